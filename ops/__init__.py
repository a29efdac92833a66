"""The operations that layers are written in.

Each has one torch definition, which is what eager runs. At export, a kernel takes its place.
"""

from sharktank_like.ops.attention import cache_write, paged_attention, rotary
from sharktank_like.ops.products import amax, embedding, fused_linear, linear, quantize, token_amax
from sharktank_like.ops.tokenwise import (
    add,
    concatenate,
    convert,
    gate,
    last_token,
    maximum,
    rms_norm,
    scale_channels,
    top_k,
)

__all__ = [
    "add",
    "amax",
    "cache_write",
    "concatenate",
    "convert",
    "embedding",
    "fused_linear",
    "gate",
    "last_token",
    "linear",
    "maximum",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rotary",
    "scale_channels",
    "token_amax",
    "top_k",
]
