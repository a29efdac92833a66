"""Gemma 4: wider heads for full attention, shared keys, embeddings per block, and experts."""

from dataclasses import replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import blocks, gemma, gguf_metadata, llama, multimodal, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.families.translation import (
    SHARES_KEYS,
    Module,
    Place,
    Rows,
    Translation,
    expert_stacks,
)
from sharktank_like.models.layers import Attention, Block, FeedForward, LayerEmbedding, MoE, Rotary
from sharktank_like.support.limits import MOST_HEAD_CHANNELS

_SIZES = gemma.SIZES | {"vocab_size": 262144, "num_hidden_layers": 30}
_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_USUAL_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}
_STILL = 1e30
"""Divides the frequency of a channel that is not rotated."""
_LAYER = "model.layers.{}"
_NAMES: dict[str, Place] = {
    **gemma.NAMES,
    "blk.{}.layer_embd_norm": "model.per_layer_projection_norm",
    "blk.{}.layer_gate": f"{_LAYER}.per_layer_input_gate",
    "blk.{}.layer_down": f"{_LAYER}.per_layer_projection",
    "blk.{}.layer_post_norm": f"{_LAYER}.post_per_layer_input_norm",
    "blk.{}.output_scale": Module(f"{_LAYER}.layer_scalar", bare=True),
    "blk.{}.ffn_gate_inp": f"{_LAYER}.router.proj",
    "blk.{}.ffn_expert_scale": Module(f"{_LAYER}.router.per_expert_scale", bare=True),
    "blk.{}.ffn_norm_exps": f"{_LAYER}.pre_feedforward_layernorm_2",
    "blk.{}.ffn_post_norm_exps": f"{_LAYER}.post_feedforward_layernorm_2",
    "blk.{}.ffn_norm_shexp": f"{_LAYER}.pre_feedforward_layernorm",
    "blk.{}.ffn_post_norm_shexp": f"{_LAYER}.post_feedforward_layernorm_1",
    **{f"{node}_shexp": name for node, name in llama.FEED_FORWARD_NAMES.items()},
}
_UNWEIGHTED = "blk.{}.attn_v_norm"


def translate_multimodal(config: Settings) -> Translation:
    return multimodal.language_model(config, translate, tied=True)


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**_DEFAULTS).with_usual_sizes(**_SIZES)
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        config.refuse("use_bidirectional_attention", "text is only read from left to right")
    length, common = (
        config.size("max_position_embeddings"),
        config.with_options(per_layer_config={}),
    )
    decoder = llama.read_decoder_with(common, Rotary(), length, gemma.read_feed_forward(config))
    decoder = _read_heads(_read_windows(decoder, config), config)
    decoder = _with_shared_keys(decoder, config, "num_kv_shared_layers")
    decoder = blocks.with_blocks(decoder, lambda _, block: _read_feed_forward(block, config))
    logit_cap = config.optional_number("final_logit_softcapping")
    decoder = _completed(decoder, _read_layer_embedding(config, decoder), logit_cap)

    names = _NAMES | _router_norm(f"{_LAYER}.router.scale")
    names |= _slices(decoder, "model.embed_tokens_per_layer", "model.per_layer_model_projection")
    if isinstance(moe := decoder.blocks[0].feed_forward, MoE):
        stacks, projections = f"{_LAYER}.experts", ("gate_proj", "up_proj", "down_proj")
        names |= expert_stacks(stacks, stacks, projections, moe.expert.hidden_width)
    skipped = {}
    for index, block in enumerate(decoder.blocks):
        if block.attention.shares_kv_with is not None:
            skipped[f"model.layers.{index}.self_attn.[kv]_*"] = SHARES_KEYS
        elif config.flag("attention_k_eq_v", False) and not block.attention.window:
            names[f"blk.{index}.attn_v"] = llama.NAMES["blk.{}.attn_k"]
    biased, tied = llama.read_biased(config), config.flag("tie_word_embeddings", True)
    return Translation(decoder, names, biased, tied, {_UNWEIGHTED: torch.ones(())}, skipped)


def _read_windows(decoder: Decoder, config: Settings) -> Decoder:
    decoder = blocks.read_mixed_windows(decoder, config, blocks.all_but_every(6, decoder))
    *others, last = decoder.blocks
    if last.attention.window and "layer_types" in config:
        config.ignore("layer_types", "for the last layer, which always has full attention")
    return replace(decoder, blocks=(*others, blocks.with_attention(last, window=None)))


def _read_heads(decoder: Decoder, config: Settings) -> Decoder:
    """Each layer's size and number of KV heads, and the rotary positions that go with them."""
    config.tolerate(rope_scaling=None, rope_theta=None)
    if "rope_parameters" not in config:
        config = config.with_options(rope_parameters=_USUAL_ROPE)
    overrides, rotaries = _read_overrides(decoder, config), dict[tuple[str, int], Rotary]()

    def edit(index: int, block: Block) -> Block:
        own, usual = overrides[index], block.attention
        dim = own.size("head_dim", usual.head_dim, MOST_HEAD_CHANNELS)
        count = own.size("num_key_value_heads", usual.kv_head_count)
        own.refuse_unread()
        kind = "sliding_attention" if usual.window else "full_attention"
        if (kind, dim) not in rotaries:
            section = config.section("rope_parameters").section(kind)
            rotaries[kind, dim] = _read_rotary(config, section, dim)
        rotary = rotaries[kind, dim]
        return blocks.with_attention(block, head_dim=dim, kv_head_count=count, rotary=rotary)

    return blocks.with_blocks(decoder, edit)


def _read_overrides(decoder: Decoder, config: Settings) -> list[Settings]:
    """Published configs describe the full layers once; transformers saves each of them."""
    depth = len(decoder.blocks)
    if "per_layer_config" not in config.given:
        wide = {"head_dim": config.size("global_head_dim", 512, MOST_HEAD_CHANNELS)}
        if config.flag("attention_k_eq_v", False) and "num_global_key_value_heads" in config:
            wide["num_key_value_heads"] = config.size("num_global_key_value_heads")
        full = (str(n) for n, block in enumerate(decoder.blocks) if not block.attention.window)
        config = config.with_options(per_layer_config=dict.fromkeys(full, wide))
    layers = config.section("per_layer_config")
    keys = {int(key): key for key in layers.given if key.isdecimal()}
    overrides = [layers.section(keys.get(index, str(index))) for index in range(depth)]
    layers.refuse_unread()
    return overrides


def _read_rotary(config: Settings, section: Settings, dim: int) -> Rotary:
    """`proportional` keeps the frequencies of a whole head, and stops the slowest of them."""
    base = section.number("rope_theta")
    if rope.kind_of(section) != "proportional":
        return rope.read_rotary(config, dim, lenient=True, rope=section)[0]
    share = section.number("partial_rotary_factor", 1)
    if share > 1:
        section.refuse("partial_rotary_factor", "it should be at most 1")
    moving = int(share * dim // 2)
    divisors = (section.number("factor", 1),) * moving + (_STILL,) * (dim // 2 - moving)
    rope.ignore_unread(section)
    return Rotary(base, divisors)


def _with_shared_keys(decoder: Decoder, config: Settings, key: str) -> Decoder:
    """The last blocks read the keys of the last earlier block that attends as they do."""
    first = len(decoder.blocks) - config.count(key, 0, len(decoder.blocks))
    owners = {block.attention.window: n for n, block in enumerate(decoder.blocks[:first])}

    def edit(index: int, block: Block) -> Block:
        if block.attention.window not in owners:
            config.refuse(key, "each type of layer needs one that has keys of its own")
        owner = owners[block.attention.window]
        return block if index < first else blocks.with_attention(block, shares_kv_with=owner)

    return blocks.with_blocks(decoder, edit)


def _read_feed_forward(block: Block, config: Settings) -> Block:
    dense = gemma.read_feed_forward(config)
    if config.flag("use_double_wide_mlp", False) and block.attention.shares_kv_with is not None:
        dense = replace(dense, hidden_width=2 * dense.hidden_width)
    if not config.flag("enable_moe_block", False):
        return replace(block, feed_forward=dense)
    expert = gemma.read_feed_forward(config, "moe_intermediate_size")
    counts = config.size("num_experts"), config.size("top_k_experts")
    return _with_experts(block, dense, MoE(expert, *counts, scales_experts=True))


def _with_experts(block: Block, dense: FeedForward, routed: MoE) -> Block:
    return replace(block, feed_forward=replace(routed, shared=dense, own_norms=block.norm))


def _read_layer_embedding(config: Settings, decoder: Decoder) -> LayerEmbedding | None:
    if not (width := config.count("hidden_size_per_layer_input", 0)):
        return None
    rows = config.size("vocab_size_per_layer_input", 262144)
    if rows < decoder.vocabulary_size:
        config.refuse("vocab_size_per_layer_input", "every token needs a row")
    return LayerEmbedding(rows, width, gemma.read_feed_forward(config).activation)


def _completed(decoder: Decoder, embedding: LayerEmbedding | None, cap: float | None) -> Decoder:
    """With what no option turns off."""
    norms = {"qk_norm": decoder.norm, "v_norm": decoder.norm}
    decoder = blocks.with_every_attention(decoder, scale=1.0, **norms)
    decoder = blocks.with_every_block(
        decoder, post_norms=True, scales_output=True, layer_embedding=embedding
    )
    return replace(gemma.with_scaled_embedding(decoder), logit_cap=cap)


def _router_norm(name: str) -> dict[str, Place]:
    """The router's input is normalized, scaled by channel, and divided by the root of its width."""

    def divided(scale: torch.Tensor) -> torch.Tensor:
        return scale.float() * scale.shape[-1] ** -0.5

    def restored(scale: torch.Tensor) -> torch.Tensor:
        return scale * scale.shape[-1] ** 0.5

    return {"blk.{}.ffn_norm_inp": Module(name, bare=True, convert=divided, restore=restored)}


def _slices(decoder: Decoder, table: str, projection: str) -> dict[str, Place]:
    """One table and one projection hold the embeddings of all blocks."""
    names: dict[str, Place] = {}
    for index, block in enumerate(decoder.blocks):
        if embedding := block.layer_embedding:
            own = range(index * embedding.width, (index + 1) * embedding.width)
            rows = Rows(torch.tensor(own), len(decoder.blocks) * embedding.width)
            names[f"blk.{index}.layer_embd"] = Module(table, columns=own)
            names[f"blk.{index}.layer_embd_proj"] = Module(projection, rows)
    return names


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    heads, norm = config.size("attention.head_count"), gguf_metadata.read_rms_norm(config)
    config.expect(**{"attention.causal": True})
    sizes = config.size("embedding_length"), config.size("context_length")
    block = Block(Attention(heads, heads, 2), FeedForward(1), norm)  # each block gets its sizes
    decoder = blocks.repeated(block, config, *sizes, "block_count")
    decoder, depth = gguf_metadata.read_windows(decoder, config, 6), len(decoder.blocks)
    kv_heads = config.sizes("attention.head_count_kv", depth)
    widths = config.sizes("feed_forward_length", depth)
    full, sliding = _read_gguf_head(config, ""), _read_gguf_head(config, "_swa")
    full["rotary"] = replace(
        full["rotary"], divisors=tuple(config.numbers("rope_freqs.weight", full["head_dim"] // 2))
    )
    expert_width = config.count("expert_feed_forward_length", 0)
    counts = config.count("expert_count", 0), config.count("expert_used_count", 0)

    def edit(index: int, block: Block) -> Block:
        head = sliding if block.attention.window else full
        block = blocks.with_attention(block, kv_head_count=kv_heads[index], **head)
        dense = FeedForward(widths[index], "gelu_tanh")
        if f"blk.{index}.ffn_gate_inp.weight" not in tensors:
            return replace(block, feed_forward=dense)
        # In NVFP4, the experts' factors are part of their weights' global scales.
        is_scaled = f"blk.{index}.ffn_down_exps.scale" in tensors
        routed = MoE(FeedForward(expert_width, "gelu_tanh"), *counts, scales_experts=is_scaled)
        return _with_experts(block, dense, routed)

    decoder = blocks.with_blocks(decoder, edit)
    decoder = _with_shared_keys(decoder, config, "attention.shared_kv_layers")
    width = config.count("embedding_length_per_layer_input", 0)
    embedding = LayerEmbedding(decoder.vocabulary_size, width, "gelu_tanh") if width else None
    return _completed(decoder, embedding, config.optional_number("final_logit_softcapping"))


def _read_gguf_head(config: Settings, suffix: str) -> Options:
    dim = config.size(f"attention.key_length{suffix}", most=MOST_HEAD_CHANNELS)
    config.expect(**{f"attention.value_length{suffix}": dim, f"rope.dimension_count{suffix}": dim})
    return {"head_dim": dim, "rotary": Rotary(config.number(f"rope.freq_base{suffix}", 1e4))}


def gguf_names(decoder: Decoder) -> dict[str, Place]:
    names = {**_GGUF_NAMES, **_router_norm("blk.{}.ffn_gate_inp.scale")}
    for index, block in enumerate(decoder.blocks):
        if not block.attention.window:  # there the keys may serve as values
            names[f"blk.{index}.attn_v"] = Module("blk.{}.attn_v"), Module("blk.{}.attn_k")
    return names | _slices(decoder, "per_layer_token_embd", "per_layer_model_proj")


_GGUF_NAMES: dict[str, Place] = {
    "blk.{}.layer_embd_norm": "per_layer_proj_norm",
    "blk.{}.layer_gate": "blk.{}.inp_gate",
    "blk.{}.layer_down": "blk.{}.proj",
    "blk.{}.layer_post_norm": "blk.{}.post_norm",
    "blk.{}.output_scale": "blk.{}.layer_output_scale",
    "blk.{}.ffn_expert_scale": Module("blk.{}.ffn_down_exps.scale", bare=True),
    "blk.{}.ffn_norm_exps": "blk.{}.pre_ffw_norm_2",
    "blk.{}.ffn_post_norm_exps": "blk.{}.post_ffw_norm_2",
    "blk.{}.ffn_norm_shexp": "blk.{}.ffn_norm",
    "blk.{}.ffn_post_norm_shexp": "blk.{}.post_ffw_norm_1",
    **{f"{node}_shexp": node for node in llama.FEED_FORWARD_NAMES},
}
_GGUF = Gguf("gemma4", read_gguf, names=gguf_names, unweighted=(_UNWEIGHTED,))
FAMILIES = {
    "gemma4_text": Family(translate, _GGUF, Writer("Gemma4ForCausalLM")),
    "gemma4": Family(translate_multimodal),
}
