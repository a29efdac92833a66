"""The options of GGUF's metadata that the families share."""

from dataclasses import replace

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.blocks import repeated
from sharktank_like.models.families.rope import read_rotary
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Rotary
from sharktank_like.ops.tokenwise import Activation

_YARN_OPTIONS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}


def read_rms_normed(config: Settings, hidden_width: int) -> Decoder:
    norm = Norm(config.number("attention.layer_norm_rms_epsilon"))
    return _read_decoder(config, FeedForward(hidden_width), norm)


def read_layer_normed(config: Settings, activation: Activation) -> Decoder:
    layer = FeedForward(config.size("feed_forward_length"), activation, gated=False)
    norm = Norm(config.number("attention.layer_norm_epsilon"), centred=True)
    return _read_decoder(config, layer, norm)


def _read_decoder(config: Settings, layer: FeedForward, norm: Norm) -> Decoder:
    width, heads = config.size("embedding_length"), config.size("attention.head_count")
    head_dim = config.size("attention.key_length", width // heads)
    config.expect(**{"attention.value_length": head_dim, "attention.causal": True})
    length = config.size("context_length")
    rotary = _read_rotary(config, head_dim, length)
    attention = Attention(heads, config.size("attention.head_count_kv", heads), head_dim, rotary)
    return repeated(Block(attention, layer, norm), config, width, length, "block_count")


def _read_rotary(config: Settings, head_dim: int, length: int) -> Rotary:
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
    rotary, _ = read_rotary(Settings({"rope_parameters": rope}, "the GGUF's metadata"), width)
    return rotary if width == head_dim else replace(rotary, width=width)
