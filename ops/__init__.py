"""The operations that layers are written in.

Each has one torch definition, which is what eager runs. At export, a kernel takes its place.
"""

from sharktank_like.ops.attention import cache_write, paged_attention, rotary
from sharktank_like.ops.products import amax, embedding, fused_linear, linear, quantize
from sharktank_like.ops.tokenwise import add, gate, last_token, rms_norm, scale_channels, top_k

__all__ = [
    "add",
    "amax",
    "cache_write",
    "embedding",
    "fused_linear",
    "gate",
    "last_token",
    "linear",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rotary",
    "scale_channels",
    "top_k",
]
