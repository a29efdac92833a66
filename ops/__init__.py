"""The operations that layers are written in.

Each has one torch definition, which is what eager runs. At export, a kernel takes its place.
"""

from sharktank_like.ops.attention import cache_write, paged_attention, positions, rotary
from sharktank_like.ops.experts import (
    biased_scores,
    expert_bias,
    expert_linear,
    head_linear,
    keep_rows,
    limit_groups,
    mix,
    renumber,
    route,
    spread,
)
from sharktank_like.ops.products import amax, embedding, fused_linear, linear, quantize, token_amax
from sharktank_like.ops.recurrent import causal_conv, delta_rule
from sharktank_like.ops.scaling import clamped_swiglu, gate, mean_square, normalize, scale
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
    "biased_scores",
    "cache_write",
    "causal_conv",
    "clamped_swiglu",
    "concatenate",
    "convert",
    "delta_rule",
    "embedding",
    "expert_bias",
    "expert_linear",
    "fused_linear",
    "gate",
    "head_linear",
    "keep_rows",
    "last_token",
    "limit_groups",
    "linear",
    "maximum",
    "mean_square",
    "mix",
    "norm",
    "normalize",
    "paged_attention",
    "positions",
    "quantize",
    "renumber",
    "rotary",
    "route",
    "scale",
    "scale_channels",
    "spread",
    "token_amax",
    "top_k",
]
