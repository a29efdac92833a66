"""What a family produces, and the parts of a Hugging Face config that families share."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.layers import Rotary
from sharktank_like.ops.tokenwise import Activation

ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True)
class Translation:
    decoder: Decoder
    names: Mapping[str, str]
    """From our nodes to the checkpoint's modules. `{}` stands for a block's number."""
    biased: Collection[str]
    """The nodes, as in `names`, that have a bias."""
    tied: bool
    """Whether the head is the embedding table."""


def read_rotary(config: Settings, dim: int, context_length: int) -> Rotary:
    """Reads both spellings: `rope_theta` with `rope_scaling`, and `rope_parameters`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for settings in (config, rope):
        settings.expect(partial_rotary_factor=1)
    base = rope.number("rope_theta", config.number("rope_theta", 10000))
    kinds = {kind: kind for kind in ("default", "linear", "llama3")}
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", kinds, "default")
    if kind == "default":
        return Rotary(base)
    if kind == "linear":
        return Rotary(base, (rope.number("factor"),) * (dim // 2))
    return Rotary(base, _llama3_divisors(rope, Rotary(base).frequencies(dim), context_length))


def _llama3_divisors(
    rope: Settings, frequencies: tuple[float, ...], context_length: int
) -> tuple[float, ...]:
    """Channels that turned often within the original context stay; slow ones are slowed more."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        rope.refuse("high_freq_factor", "it must exceed low_freq_factor")
    original_length = rope.size("original_max_position_embeddings", context_length)
    turns = torch.tensor(frequencies, dtype=torch.float64) * original_length / math.tau
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return tuple((1 / (kept + (1 - kept) / rope.number("factor"))).float().tolist())
