"""Qwen3.5, dense or with experts: Qwen3-Next with its projections apart."""

from functools import partial

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import experts, multimodal, qwen2_moe, qwen3_next
from sharktank_like.models.families.family import Family, Gguf, Writer
from sharktank_like.models.families.qwen3_next import LINEAR
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Place, Rows, Translation

_MOE_SIZES = qwen3_next.SIZES | {"vocab_size": 248320, "num_hidden_layers": 40}
_SIZES = _MOE_SIZES | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32}


def translate(config: Settings) -> Translation:
    config = config.with_defaults(**qwen3_next.DEFAULTS | {"num_key_value_heads": 4})
    config = config.with_usual_sizes(**_SIZES)
    return _translation(config, qwen3_next.read_decoder(config), {})


def translate_moe(config: Settings) -> Translation:
    config = config.with_defaults(**qwen3_next.DEFAULTS, num_experts=256, num_experts_per_tok=8)
    config = config.with_usual_sizes(**_MOE_SIZES)
    config.tolerate(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    decoder = qwen3_next.read_decoder(config, qwen2_moe.read_moe(config, is_normalized=True))
    return _translation(config, decoder, experts.names(config, "shared_expert"))


def _translation(config: Settings, decoder: Decoder, own: dict[str, Place]) -> Translation:
    rows = qwen3_next.convolved_rows(qwen3_next.read_linear_attention(config))
    projections: dict[str, Place] = {
        "blk.{}.ssm_qkv": Module(f"{LINEAR}.in_proj_qkv", rows),
        "blk.{}.ssm_gate": f"{LINEAR}.in_proj_z",
        "blk.{}.ssm_alpha": f"{LINEAR}.in_proj_a",
        "blk.{}.ssm_beta": f"{LINEAR}.in_proj_b",
    }
    return qwen3_next.translation(config, decoder, own | projections)


def gguf_names(decoder: Decoder) -> dict[str, Place]:
    """The files have the first value head of every group, then the second of every group..."""
    names = qwen3_next.gguf_names(decoder)
    linear = next((b.attention for b in decoder.blocks if b.attention.delta_rule), None)
    if linear is None:
        return names
    count = linear.head_count
    heads = torch.arange(count).view(-1, linear.kv_head_count).T.flatten()
    values = torch.arange(count * linear.value_dim).view(count, -1)[heads].flatten()
    convolved, size = qwen3_next.convolved_rows(linear, values), len(values)

    def apart_or_joined(name: str, rows: Rows, joined: str, before: int, after: int) -> Place:
        part = Rows(before + rows.picked, before + rows.total + after)
        return Module(f"blk.{{}}.{name}", rows), Module(f"blk.{{}}.{joined}", part)

    by_head, by_channel = Rows(heads, count), Rows(values, size)
    return names | {
        "blk.{}.ssm_qkv": apart_or_joined("attn_qkv", convolved, _INPUTS, 0, size),
        "blk.{}.ssm_gate": apart_or_joined("attn_gate", by_channel, _INPUTS, convolved.total, 0),
        "blk.{}.ssm_beta": apart_or_joined("ssm_beta", by_head, _GATES, 0, count),
        "blk.{}.ssm_alpha": apart_or_joined("ssm_alpha", by_head, _GATES, count, 0),
        "blk.{}.ssm_conv1d": Module("blk.{}.ssm_conv1d", convolved),
        "blk.{}.ssm_a": Module("blk.{}.ssm_a", by_head, bare=True),
        "blk.{}.ssm_dt": Module("blk.{}.ssm_dt.bias", by_head, bare=True),
        "blk.{}.ssm_out": Module("blk.{}.ssm_out", column_order=by_channel),
    }


_INPUTS, _GATES = "attn_qkv_gate", "ssm_beta_alpha"
_gguf = partial(Gguf, read=qwen3_next.read_gguf, names=gguf_names)
_family = partial(Family, tokenizer_class="Qwen3_5Tokenizer", forces_tokenizer=True)
_whole, _text = partial(multimodal.language_model, tied=False), multimodal.text_model
FAMILIES = {
    "qwen3_5": _family(partial(_whole, translate=translate)),
    "qwen3_5_text": _family(
        partial(_text, translate=translate),
        _gguf("qwen35"),
        Writer("Qwen3_5ForCausalLM"),
        forces_tokenizer=False,
    ),
    "qwen3_5_moe": _family(partial(_whole, translate=translate_moe)),
    "qwen3_5_moe_text": _family(
        partial(_text, translate=translate_moe), _gguf("qwen35moe"), Writer("Qwen3_5MoeForCausalLM")
    ),
}
