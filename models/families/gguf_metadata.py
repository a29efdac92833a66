"""GGUF's architectures. Its metadata says little: the rest is what llama.cpp does for each name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.blocks import with_attention, with_blocks
from sharktank_like.models.families.rope import read_rotary
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Norm, Rotary
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.limits import MOST_BLOCKS

SECOND_NORM = "blk.0.attn_norm_2.weight"
"""Falcon's larger models have it."""

_BAICHUAN_13B_BLOCKS = 40
_LLAMA4_SPAN, _LLAMA4_PERIOD, _MAVERICK_EXPERTS = 8192, 4, 128
_YARN_OPTIONS = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
}


@dataclass(frozen=True)
class Architecture:
    read: Callable[[Settings, int, Collection[str]], Decoder]
    """From the options, the size of the vocabulary and the names of the tensors."""
    is_paired: bool = False
    """Whether the channels that rotary turns together lie side by side."""


def _llama(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    """Also Mistral and Mixtral, and the families that differ only in their biases."""
    layer = FeedForward(config.size("feed_forward_length"))
    decoder = _plain(config, vocabulary, layer, _rms_norm(config))
    if config.get("attention.sliding_window"):
        decoder = _with_attention(decoder, window=config.size("attention.sliding_window"))
    if not config.get("expert_count"):
        config.expect(expert_used_count=0)
        return decoder
    width = config.size("expert_feed_forward_length", layer.hidden_width)
    mixture = MoE(FeedForward(width), *_expert_counts(config))
    return with_blocks(decoder, lambda _, block: replace(block, feed_forward=mixture))


def _qwen(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    layer = FeedForward(config.size("feed_forward_length") // 2)  # it counts both gate and up
    return _plain(config, vocabulary, layer, _rms_norm(config))


def _qwen3(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    decoder = _llama(config, vocabulary, names)
    return _with_attention(decoder, qk_norm=decoder.norm)


def _baichuan(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    decoder = _llama(config, vocabulary, names)
    return _with_alibi(decoder) if len(decoder.blocks) == _BAICHUAN_13B_BLOCKS else decoder


def _llama4(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    dense = FeedForward(config.size("feed_forward_length"))
    decoder = _plain(config, vocabulary, dense, _rms_norm(config))
    expert = FeedForward(config.size("expert_feed_forward_length"))
    mixture = MoE(expert, *_expert_counts(config), "sigmoid", weighs_inputs=True, shared=expert)
    step = config.size("interleave_moe_layer_step")
    config.expect(**{"attention.sliding_window": _LLAMA4_SPAN})
    norm = None if mixture.expert_count == _MAVERICK_EXPERTS else decoder.norm

    def edit(index: int, block: Block) -> Block:
        block = replace(block, feed_forward=dense if (index + 1) % step else mixture)
        if (index + 1) % _LLAMA4_PERIOD:
            return with_attention(block, qk_norm=norm, chunk=_LLAMA4_SPAN)
        return with_attention(block, rotary=None, temperature=Temperature(0.1, _LLAMA4_SPAN))

    return with_blocks(decoder, edit)


def _gpt2(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    decoder = _with_attention(_layer_normed(config, vocabulary, "gelu_tanh"), rotary=None)
    return replace(decoder, learned_positions=True)


def _gptj(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    decoder = _layer_normed(config, vocabulary, "gelu_tanh")
    return with_blocks(decoder, lambda _, block: replace(block, residual="parallel_one_norm"))


def _bloom(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    config.expect(**{"attention.max_alibi_bias": 8})
    return replace(_with_alibi(_layer_normed(config, vocabulary, "gelu_tanh")), embedding_norm=True)


def _falcon(config: Settings, vocabulary: int, names: Collection[str]) -> Decoder:
    decoder, has_two = _layer_normed(config, vocabulary, "gelu"), SECOND_NORM in names
    return with_blocks(
        decoder, lambda _, b: replace(b, residual="parallel" if has_two else "parallel_one_norm")
    )


ARCHITECTURES = {
    "baichuan": Architecture(_baichuan, is_paired=True),
    "bloom": Architecture(_bloom),
    "falcon": Architecture(_falcon),
    "gpt2": Architecture(_gpt2),
    "gptj": Architecture(_gptj, is_paired=True),
    "internlm2": Architecture(_llama, is_paired=True),
    "llama": Architecture(_llama, is_paired=True),
    "llama4": Architecture(_llama4, is_paired=True),
    "qwen": Architecture(_qwen),
    "qwen2": Architecture(_llama),
    "qwen3": Architecture(_qwen3),
    "qwen3moe": Architecture(_qwen3),
}
"""By `general.architecture`."""


def with_rotary_factors(decoder: Decoder, factors: torch.Tensor) -> Decoder:
    """`rope_freqs.weight` is the only record of Llama 3's scaling."""

    def edit(_: int, block: Block) -> Block:
        rotary = block.attention.rotary
        if rotary is None:
            return block
        scaled = torch.tensor(rotary.divisors or (1.0,) * len(factors))
        divisors = (
            factors * scaled if len(factors) == len(scaled) else factors
        )  # `Attention` checks
        return with_attention(block, rotary=replace(rotary, divisors=tuple(divisors.tolist())))

    return with_blocks(decoder, edit)


def _plain(config: Settings, vocabulary: int, layer: FeedForward, norm: Norm) -> Decoder:
    width, heads = config.size("embedding_length"), config.size("attention.head_count")
    head_dim = config.size("attention.key_length", width // heads)
    config.expect(**{"attention.value_length": head_dim, "attention.causal": True})
    length = config.size("context_length")
    rotary = _read_rotary(config, head_dim, length)
    attention = Attention(heads, config.size("attention.head_count_kv", heads), head_dim, rotary)
    blocks = (Block(attention, layer, norm),) * config.size("block_count", most=MOST_BLOCKS)
    return Decoder(config.size("vocab_size", vocabulary), width, length, blocks, norm)


def _layer_normed(config: Settings, vocabulary: int, activation: Activation) -> Decoder:
    layer = FeedForward(config.size("feed_forward_length"), activation, gated=False)
    norm = Norm(config.number("attention.layer_norm_epsilon"), centred=True)
    return _plain(config, vocabulary, layer, norm)


def _rms_norm(config: Settings) -> Norm:
    return Norm(config.number("attention.layer_norm_rms_epsilon"))


def _expert_counts(config: Settings) -> tuple[int, int]:
    return config.size("expert_count"), config.size("expert_used_count")


def _read_rotary(config: Settings, head_dim: int, length: int) -> Rotary:
    turning = config.size("rope.dimension_count", head_dim, most=head_dim)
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
    rotary, _ = read_rotary(Settings({"rope_parameters": rope}, "the GGUF's metadata"), turning)
    return rotary if turning == head_dim else replace(rotary, width=turning)


def _with_attention(decoder: Decoder, **changes: object) -> Decoder:
    return with_blocks(decoder, lambda _, block: with_attention(block, **changes))


def _with_alibi(decoder: Decoder) -> Decoder:
    slopes = alibi_slopes(decoder.blocks[0].attention.head_count)
    return _with_attention(decoder, rotary=None, slopes=slopes)
