"""The quantizers of the KV cache: `q_cache`, on the nodes `attn_k` and `attn_v`."""

from collections.abc import Iterable

import torch

from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.quantizers import StaticScaledQuantizer
from sharktank_like.types.theta import Theta

_NAMES = ("attn_k.q_cache", "attn_v.q_cache")


def cache_quantizers(block: Theta) -> tuple[StaticScaledQuantizer, ...]:
    """Keys are rounded as they enter the cache, which is after rotary."""
    return tuple(block.tensor(name) for name in _NAMES if name in block)


def cache_code_type(blocks: Iterable[Theta]) -> torch.dtype | None:
    """The type of the codes that the cache holds, or None if it holds floats."""
    cached = (block for block in blocks if "ssm_qkv" not in block)
    found = (block.optional_tensor(name) for block in cached for name in _NAMES)
    dtypes = {quantizer and quantizer.dtype for quantizer in found}
    if len(dtypes) > 1:
        listed = " and ".join(sorted(dtype_name(dtype) if dtype else "none" for dtype in dtypes))
        raise InputError(
            "the cache has one type, so attn_k and attn_v of every block need a q_cache of one "
            f"dtype, or none at all; here they have {listed}"
        )
    return dtypes.pop() if dtypes else None
