"""Qwen3.5, dense or with experts: Qwen3-Next with its projections apart."""

from functools import partial

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families import experts, multimodal, qwen2_moe, qwen3_next
from sharktank_like.models.families.family import Family
from sharktank_like.models.families.qwen3_next import LINEAR
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Place, Translation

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


_family = partial(Family, tokenizer_class="Qwen3_5Tokenizer", forces_tokenizer=True)
FAMILIES = {
    "qwen3_5": _family(partial(multimodal.language_model, translate=translate, tied=False)),
    "qwen3_5_text": _family(
        partial(multimodal.text_model, translate=translate), forces_tokenizer=False
    ),
    "qwen3_5_moe": _family(partial(multimodal.language_model, translate=translate_moe, tied=False)),
    "qwen3_5_moe_text": _family(partial(multimodal.text_model, translate=translate_moe)),
}
