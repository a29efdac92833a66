"""DeepSeek-V2 and V3, and Kimi K2 and K2.5: latent attention, and experts chosen by groups."""

import math
from dataclasses import replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, experts, gguf_metadata, llama, multimodal, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Place, Rows, Translation, forms_of
from sharktank_like.models.latent import Latent
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE
from sharktank_like.support.limits import MOST_HEAD_CHANNELS

_V2_SIZES = llama.SIZES | {"vocab_size": 102400, "moe_intermediate_size": 1407}
_V3_SIZES = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
}
_V2_DEFAULTS = {
    "q_lora_rank": 1536,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1,
}
_V3_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "num_mtp_layers": 1,
}
_ATTENTION = "model.layers.{}.self_attn"
_BIASED = ("blk.{}.attn_q_a", "blk.{}.attn_k", "blk.{}.attn_v", "blk.{}.attn_output")


def translate_v2(config: Settings) -> Translation:
    config = config.with_defaults(**_V2_DEFAULTS).with_usual_sizes(**_V2_SIZES)
    # The publisher's code acts on these and transformers does not, so their meaning is in doubt.
    config.expect(scoring_func="softmax", norm_topk_prob=False)
    moe = experts.read_routed(config, "num_experts")
    if config.choice("topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"):
        groups = experts.groups(config.size("n_group"), config.size("topk_group"), by_best=1)
        moe = replace(moe, groups=groups)
    translation = _translation(config, moe, is_paired=True)
    if not config.flag("mlp_bias", False):
        return translation
    dense = [node + suffix for node in llama.FEED_FORWARD_NAMES for suffix in ("", "_shexp")]
    return replace(translation, biased=[*translation.biased, *dense])


def translate_v3(config: Settings) -> Translation:
    config = config.with_defaults(**_V3_DEFAULTS).with_usual_sizes(**_V3_SIZES)
    is_paired = config.flag("rope_interleave", False)
    return _translation(config, experts.read_biased_routed(config), is_paired)


def translate_multimodal(config: Settings) -> Translation:
    if "text_config" not in config:
        config.refuse("text_config", "it should describe the language model")
    kinds = dict.fromkeys(("deepseek_v3", "kimi_k2"), translate_v3)
    text = config.section("text_config").choice("model_type", kinds, "deepseek_v3")
    return multimodal.language_model(config, text, tied=True, also=(_as_saved,))


def _as_saved(name: str) -> str:
    """transformers saves Kimi K2.5's layers under the name that its vision tower has for them."""
    return "language_model." + name.replace(".layers.", ".blocks.")


def _translation(config: Settings, moe: MoE, is_paired: bool) -> Translation:
    decoder = experts.after_dense_blocks(_read_dense(config), config, moe)
    attention = decoder.blocks[0].attention
    queries = f"{_ATTENTION}.q_b_proj" if "q_lora_rank" in config else f"{_ATTENTION}.q_proj"
    names = {
        **llama.NAMES,
        **experts.names(config, "shared_experts"),
        **_unfused(attention, queries, f"{_ATTENTION}.kv_a_proj_with_mqa", is_paired),
        **_expansions(attention, f"{_ATTENTION}.kv_b_proj"),
        "blk.{}.attn_q_a": f"{_ATTENTION}.q_a_proj",
        "blk.{}.attn_q_a_norm": f"{_ATTENTION}.q_a_layernorm",
        "blk.{}.attn_v_norm": f"{_ATTENTION}.kv_a_layernorm",
    }
    biased = _BIASED if config.flag("attention_bias", False) else ()
    skipped = experts.skipped(decoder, config)
    return Translation(decoder, names, biased, llama.is_tied(config), skipped=skipped)


def _read_dense(config: Settings) -> Decoder:
    heads = config.size("num_attention_heads")
    config.tolerate(num_key_value_heads=heads)
    latent = Latent(
        config.size("kv_lora_rank", 512),
        config.size("qk_nope_head_dim", 128, MOST_HEAD_CHANNELS),
        config.size("v_head_dim", 128, MOST_HEAD_CHANNELS),
        config.size("q_lora_rank") if "q_lora_rank" in config else None,
    )
    dim, section = config.size("qk_rope_head_dim", 64), rope.section(config)
    strength, factor = 0.0, 1.0
    if rope.kind_of(section) != "default" and section.get("mscale_all_dim"):
        strength, factor = 0.1 * section.number("mscale_all_dim"), section.number("factor")
        if not section.get("mscale"):  # then it acts on the scores alone
            section = section.with_options(mscale_all_dim=None)
    rotary, length = rope.read_rotary(config, dim, lenient=True, rope=section)
    attention = _sharpened(Attention(heads, 1, dim, rotary, latent=latent), strength, factor)
    block = Block(attention, llama.read_feed_forward(config), llama.read_norm(config))
    return blocks.repeated(block, config, config.size("hidden_size"), length)


def _sharpened(attention: Attention, strength: float, factor: float) -> Attention:
    """YaRN's factor on queries and keys, here on all of their channels."""
    scale = attention.score_scale * (1 + strength * math.log(max(factor, 1))) ** 2
    return replace(attention, scale=scale) if strength else attention


def _unfused(attention: Attention, queries: str, keys: str, is_paired: bool) -> dict[str, Place]:
    """Each head's query ends with its rotary part, and so does the one key after the latent."""
    assert attention.latent is not None
    dim, heads, latent = attention.head_dim, attention.head_count, attention.latent
    order = [*range(0, dim, 2), *range(1, dim, 2)] if is_paired else list(range(dim))

    def split(name: str, count: int, plain: int) -> tuple[Module, Module]:
        rows = torch.arange(count * (plain + dim)).view(count, -1)
        first, last = rows[:, :plain].flatten(), rows[:, plain:][:, order].flatten()
        return Module(name, Rows(first, rows.numel())), Module(name, Rows(last, rows.numel()))

    modules = (*split(queries, heads, latent.key_dim), *split(keys, 1, latent.width))
    nodes = ("blk.{}.attn_q_nope", "blk.{}.attn_q", "blk.{}.attn_v", "blk.{}.attn_k")
    return dict(zip(nodes, modules, strict=True))


def _expansions(attention: Attention, name: str) -> dict[str, Place]:
    """The module makes each head's key and value of the latent. We apply the first backwards."""
    assert attention.latent is not None
    sizes = [attention.latent.key_dim, attention.latent.value_dim]

    def parts(weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return weight.unflatten(0, (attention.head_count, sum(sizes))).split(sizes, 1)

    def joined(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    return {
        "blk.{}.attn_k_b": Module(name, convert=lambda w: parts(w)[0].mT, restore=joined),
        "blk.{}.attn_v_b": Module(name, convert=lambda w: parts(w)[1], restore=joined),
    }


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    heads, length = config.size("attention.head_count"), config.size("context_length")
    dim, width = config.size("rope.dimension_count"), config.size("attention.kv_lora_rank")
    suffix = "_mla" if "attention.key_length_mla" in config else ""
    cached = {"head_count_kv": 1, "key_length": width + dim, "value_length": width}
    for key, size in (cached if suffix else {"head_count_kv": heads}).items():
        config.expect(**{f"attention.{key}": size})
    key_size = config.size(f"attention.key_length{suffix}", most=MOST_HEAD_CHANNELS)
    if key_size <= dim:
        config.refuse(f"attention.key_length{suffix}", f"the rotary part alone has {dim} channels")
    value_size = config.size(f"attention.value_length{suffix}", most=MOST_HEAD_CHANNELS)
    rank = config.count("attention.q_lora_rank", 0) or None
    latent = Latent(width, key_size - dim, value_size, rank)
    key = "rope.scaling.yarn_log_multiplier"
    strength = config.number(key) if config.get(key) else 0
    # The files lack mscale. As published it equals mscale_all_dim, and the two cancel in rotary.
    yarn = {"attention_factor": 1} if strength else {}
    rotary = gguf_metadata.read_scaled_rotary(config, dim, length, **yarn)
    factor = config.number("rope.scaling.factor", 1)
    attention = _sharpened(Attention(heads, 1, dim, rotary, latent=latent), strength, factor)
    dense = FeedForward(config.size("feed_forward_length"))
    block = Block(attention, dense, gguf_metadata.read_rms_norm(config))
    decoder = blocks.repeated(block, config, config.size("embedding_length"), length, "block_count")
    return experts.read_gguf(decoder, config, tensors)


def gguf_names(decoder: Decoder) -> dict[str, Place]:
    """Older files have `attn_kv_b`, and newer ones its two parts as we have them."""
    attention = decoder.blocks[0].attention
    has_rank = attention.latent and attention.latent.query_rank
    queries = "blk.{}.attn_q_b" if has_rank else "blk.{}.attn_q"
    names = _unfused(attention, queries, "blk.{}.attn_kv_a_mqa", is_paired=True)
    for node, older in _expansions(attention, "blk.{}.attn_kv_b").items():
        names[node] = Module(node, convert=torch.Tensor.contiguous), *forms_of(older)
    return names | {"blk.{}.attn_v_norm": "blk.{}.attn_kv_a_norm"}


_GGUF = Gguf("deepseek2", read_gguf, names=gguf_names)
_V3 = Family(translate_v3, writer=Writer("DeepseekV3ForCausalLM"))
FAMILIES = {
    "deepseek_v2": Family(translate_v2, _GGUF, Writer("DeepseekV2ForCausalLM")),
    "deepseek_v3": _V3,
    "kimi_k2": _V3,
    "kimi_k25": Family(translate_multimodal),
}
