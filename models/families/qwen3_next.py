"""Qwen3-Next: most layers attend by the gated delta rule, and the others have an output gate."""

from dataclasses import replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.delta import DeltaRule
from sharktank_like.models.families import blocks, experts, gguf_metadata, llama, qwen2_moe, rope
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    PREDICTS_AHEAD,
    Module,
    Place,
    Rows,
    Translation,
    forms_of,
    offset_norms,
)
from sharktank_like.models.layers import Attention, FeedForward, MoE

SIZES = qwen2_moe.SIZES | {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_hidden_layers": 48,
}
DEFAULTS = {"num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32768}
LINEAR = "model.layers.{}.linear_attn"
_EXPERTS = {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_IS_LINEAR = {**blocks.FULL_ATTENTION, "linear_attention": True}
_SILU = dict.fromkeys(("silu", "swish"))


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**DEFAULTS, **_EXPERTS).with_usual_sizes(**SIZES)
    decoder = qwen2_moe.read_experts(read_decoder(config), config)
    linear = read_linear_attention(config)
    names = experts.names(config, "shared_expert")
    names |= fused_inputs(linear, f"{LINEAR}.in_proj_qkvz")
    names |= fused_gates(linear, f"{LINEAR}.in_proj_ba")
    return translation(config, decoder, names)


def read_decoder(config: Settings, layer: FeedForward | MoE | None = None) -> Decoder:
    config.expect(attn_output_gate=True)
    config.tolerate(use_sliding_window=False)
    for key in ("hidden_act", "output_gate_type"):  # the convolution's, and the gate's after it
        config.choice(key, _SILU, "silu")
    section = rope.section(config)
    for key in ("mrope_section", "mrope_interleaved"):  # in text, the three axes count alike
        section.get(key)
    positions = rope.read_partial_rotary(config, llama.read_head_dim(config), 0.25, section)
    decoder = llama.read_decoder_with(config, *positions, layer)
    usual = blocks.all_but_every(config.size("full_attention_interval", 4), decoder)
    is_linear = config.per_block("layer_types", _IS_LINEAR, usual)
    return with_linear_attention(decoder, read_linear_attention(config), is_linear)


def read_linear_attention(config: Settings) -> Attention:
    rule = DeltaRule(
        config.size("linear_value_head_dim", 128),
        config.size("linear_conv_kernel_dim", 4),
        llama.read_norm(config),
    )
    heads = config.size("linear_num_value_heads", 32), config.size("linear_num_key_heads", 16)
    return Attention(*heads, config.size("linear_key_head_dim", 128), None, delta_rule=rule)


def with_linear_attention(decoder: Decoder, linear: Attention, is_linear: list[bool]) -> Decoder:
    decoder = blocks.with_every_attention(decoder, qk_norm=decoder.norm, gated=True)
    return blocks.with_blocks(
        decoder, lambda i, block: replace(block, attention=linear) if is_linear[i] else block
    )


def translation(config: Settings, decoder: Decoder, own: dict[str, Place]) -> Translation:
    """`own` has the names of the experts, and of what linear attention projects."""
    heads, dim = config.size("num_attention_heads"), llama.read_head_dim(config)
    channels = convolved_rows(read_linear_attention(config))
    names = {
        **offset_norms(llama.NAMES | llama.QK_NORM_NAMES),
        **gated_queries(llama.NAMES["blk.{}.attn_q"], heads, dim),
        "blk.{}.ssm_conv1d": Module(
            f"{LINEAR}.conv1d",
            channels,
            convert=lambda w: w.flatten(1),
            restore=lambda w: w[:, None],
        ),
        "blk.{}.ssm_a": Module(
            f"{LINEAR}.A_log",
            bare=True,
            convert=lambda w: -w.float().exp(),
            restore=lambda w: (-w).log(),
        ),
        "blk.{}.ssm_dt": Module(f"{LINEAR}.dt_bias", bare=True),
        "blk.{}.ssm_norm": f"{LINEAR}.norm",
        "blk.{}.ssm_out": f"{LINEAR}.out_proj",
        **own,
    }
    biased = llama.read_biased(config)
    biased += ["blk.{}.attn_gate"] if biased else []
    skipped = {"mtp.*": PREDICTS_AHEAD}
    return Translation(decoder, names, biased, llama.is_tied(config), skipped=skipped)


def gated_queries(name: str, heads: int, dim: int) -> dict[str, Place]:
    """Each head's query is followed by its gate."""
    query, gate = _split_groups(heads, [dim, dim])
    return {"blk.{}.attn_q": Module(name, query), "blk.{}.attn_gate": Module(name, gate)}


def fused_inputs(linear: Attention, name: str) -> dict[str, Place]:
    """For each key head, its query, its key, its group's values and their gates."""
    values = linear.head_count // linear.kv_head_count * linear.value_dim
    convolved, gates = _split_groups(linear.kv_head_count, [2 * linear.head_dim + values, values])
    return {"blk.{}.ssm_qkv": Module(name, convolved), "blk.{}.ssm_gate": Module(name, gates)}


def fused_gates(linear: Attention, name: str) -> dict[str, Place]:
    group = linear.head_count // linear.kv_head_count
    beta, alpha = _split_groups(linear.kv_head_count, [group, group])
    return {"blk.{}.ssm_beta": Module(name, beta), "blk.{}.ssm_alpha": Module(name, alpha)}


def convolved_rows(linear: Attention, values: torch.Tensor | None = None) -> Rows:
    """From all queries, all keys and all values, to those of each key head in turn.

    `values` tells where each of their channels is, if they are not in order.
    """
    keys = torch.arange(linear.kv_head_count * linear.head_dim)
    values = torch.arange(linear.head_count * linear.value_dim) if values is None else values
    parts = keys, len(keys) + keys, 2 * len(keys) + values
    rows = torch.cat([part.view(linear.kv_head_count, -1) for part in parts], 1).flatten()
    return Rows(rows, len(rows))


def _split_groups(count: int, sizes: list[int]) -> list[Rows]:
    rows = torch.arange(count * sum(sizes)).view(count, -1)
    return [Rows(part.flatten(), rows.numel()) for part in rows.split(sizes, 1)]


def read_gguf(config: Settings, tensors: set[str]) -> Decoder:
    """Also Qwen3.5's. The files' norms have the 1 added."""
    config.get("rope.dimension_sections")  # in text, the three axes count alike
    if config.get("expert_count"):
        moe = qwen2_moe.read_gguf_moe(config, "softmax_of_chosen")
        decoder = gguf_metadata.read_rms_normed(config, moe.expert.hidden_width)
        decoder = blocks.with_every_block(decoder, feed_forward=moe)
    else:
        decoder = gguf_metadata.read_rms_normed(config, config.size("feed_forward_length"))
    heads = config.size("ssm.time_step_rank"), config.size("ssm.group_count")
    value_dim, rest = divmod(config.size("ssm.inner_size"), heads[0])
    if rest:
        config.refuse("ssm.inner_size", f"it should be a multiple of the {heads[0]} heads")
    rule = DeltaRule(value_dim, config.size("ssm.conv_kernel"), decoder.norm)
    linear = Attention(*heads, config.size("ssm.state_size"), None, delta_rule=rule)
    usual = blocks.all_but_every(config.size("full_attention_interval", 4), decoder)
    is_linear = gguf_metadata.read_flags(config, "attention.recurrent_layers", usual)
    return with_linear_attention(decoder, linear, is_linear)


def gguf_names(decoder: Decoder) -> dict[str, Place]:
    names: dict[str, Place] = dict(gguf_metadata.SECOND_NORM)
    for attention in {block.attention for block in decoder.blocks}:
        if not attention.delta_rule:
            names |= gated_queries("blk.{}.attn_q", attention.head_count, attention.head_dim)
            continue
        rows, older = convolved_rows(attention), fused_inputs(attention, "blk.{}.ssm_in")
        newer = Module("blk.{}.attn_qkv", rows), Module("blk.{}.attn_gate")
        names |= {
            node: (new, *forms_of(older[node])) for node, new in zip(older, newer, strict=True)
        }
        names |= fused_gates(attention, "blk.{}.ssm_ba") | {
            "blk.{}.ssm_conv1d": Module("blk.{}.ssm_conv1d", rows),
            "blk.{}.ssm_a": Module("blk.{}.ssm_a", bare=True),
            "blk.{}.ssm_dt": Module("blk.{}.ssm_dt.bias", bare=True),
        }
    return names


_GGUF, _WRITER = Gguf("qwen3next", read_gguf, names=gguf_names), Writer("Qwen3NextForCausalLM")
FAMILIES = {"qwen3_next": Family(translate, _GGUF, _WRITER, tokenizer_class="Qwen2Tokenizer")}
