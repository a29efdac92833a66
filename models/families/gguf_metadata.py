"""The options of GGUF's metadata that the families share."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.blocks import all_but_every, repeated, with_mixed_windows
from sharktank_like.models.families.rope import read_rotary
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Rotary
from sharktank_like.ops.tokenwise import Activation

_YARN_OPTIONS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}


SECOND_NORM = {"blk.{}.ffn_norm": "blk.{}.post_attention_norm"}
"""Some architectures keep the name that transformers has for the norm before the experts."""
_IS_SET = {False: False, True: True}


def read_rms_normed(config: Settings, hidden_width: int, **yarn: object) -> Decoder:
    """`yarn` is as in `read_scaled_rotary`."""
    return _read_decoder(config, FeedForward(hidden_width), read_rms_norm(config), **yarn)


def read_rms_norm(config: Settings) -> Norm:
    return Norm(config.number("attention.layer_norm_rms_epsilon"))


def read_flags(config: Settings, key: str, usual: list[bool]) -> list[bool]:
    """One for each block. Those that predict further tokens may have one too."""
    if isinstance(flags := config.get(key), list) and config.get("nextn_predict_layers"):
        config = config.with_options(**{key: flags[: len(usual)]})
    return config.per_block(key, _IS_SET, usual)


def read_windows(decoder: Decoder, config: Settings, period: int, usual: int = 0) -> Decoder:
    """The pattern is a flag for each block, or the period of those without a window."""
    key = "attention.sliding_window_pattern"
    period = period if isinstance(config.get(key), list) else config.size(key, period)
    sliding = all_but_every(period, decoder)
    if isinstance(config.get(key), list):
        sliding = read_flags(config, key, sliding)
    window = config.count("attention.sliding_window", usual)
    return with_mixed_windows(decoder, sliding, window or None)


def read_layer_normed(config: Settings, activation: Activation) -> Decoder:
    layer = FeedForward(config.size("feed_forward_length"), activation, gated=False)
    norm = Norm(config.number("attention.layer_norm_epsilon"), centred=True)
    return _read_decoder(config, layer, norm)


def _read_decoder(config: Settings, layer: FeedForward, norm: Norm, **yarn: object) -> Decoder:
    width, heads = config.size("embedding_length"), config.size("attention.head_count")
    head_dim = config.size("attention.key_length", width // heads)
    config.expect(**{"attention.value_length": head_dim, "attention.causal": True})
    length = config.size("context_length")
    rotary = read_scaled_rotary(config, head_dim, length, **yarn)
    attention = Attention(heads, config.size("attention.head_count_kv", heads), head_dim, rotary)
    return repeated(Block(attention, layer, norm), config, width, length, "block_count")


def read_scaled_rotary(config: Settings, head_dim: int, length: int, **yarn: object) -> Rotary:
    """`yarn` has the options, as in a `config.json`, that the architecture implies for YaRN."""
    width = config.size("rope.dimension_count", head_dim, most=head_dim)
    kinds = {"none": "default", "linear": "linear", "yarn": "yarn"}
    kind = config.choice("rope.scaling.type", kinds, "linear")
    factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1))
    original_length = config.size("rope.scaling.original_context_length", length)
    rope = {
        "rope_type": "default" if factor == 1 else kind,
        "rope_theta": config.number("rope.freq_base", 10000),
        "factor": factor,
        "original_max_position_embeddings": original_length,
        **{ours: config.number(key) for key, ours in _YARN_OPTIONS.items() if key in config},
    }
    if rope["rope_type"] == "yarn":
        rope |= yarn
        if "rope.scaling.yarn_truncate" in config:
            rope["truncate"] = config.flag("rope.scaling.yarn_truncate", True)
    rotary, _ = read_rotary(Settings({"rope_parameters": rope}, "the GGUF's metadata"), width)
    return rotary if width == head_dim else replace(rotary, width=width)
