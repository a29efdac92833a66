"""The operations that layers are written in.

Each has one torch definition, which is what eager runs. At export, a kernel takes its place.
"""

from sharktank_like.ops.attention import cache_write, paged_attention, positions, rotary
from sharktank_like.ops.experts import expert_linear, mix, route, spread
from sharktank_like.ops.products import amax, embedding, fused_linear, linear, quantize, token_amax
from sharktank_like.ops.tokenwise import (
    activate,
    add,
    concatenate,
    convert,
    last_token,
    maximum,
    norm,
    scale_channels,
    top_k,
)
from sharktank_like.ops.unpaged import attend

__all__ = [
    "activate",
    "add",
    "amax",
    "attend",
    "cache_write",
    "concatenate",
    "convert",
    "embedding",
    "expert_linear",
    "fused_linear",
    "last_token",
    "linear",
    "maximum",
    "mix",
    "norm",
    "paged_attention",
    "positions",
    "quantize",
    "rotary",
    "route",
    "scale_channels",
    "spread",
    "token_amax",
    "top_k",
]
