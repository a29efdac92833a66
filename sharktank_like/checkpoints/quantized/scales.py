"""What the formats with one byte per weight share: scaled weights, and static quantizers."""

import math

import torch

from sharktank_like.checkpoints.quantized.modules import FLOATS, StoredModule
from sharktank_like.support.errors import InputError
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import StaticScaledQuantizer

FP8 = torch.float8_e4m3fn
FP8_TYPES = (FP8, torch.float8_e4m3fnuz, torch.float8_e5m2)
PER_TENSOR, PER_ROW = (WHOLE, WHOLE), (1, WHOLE)

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_CACHE_SCALES = {  # by where they are stored: the projections that they belong to
    "k_scale": ("k_proj",),
    "v_scale": ("v_proj",),
    "kv_scale": ("k_proj", "v_proj"),
}
_ATTENTION_SCALES = ("q_scale", "prob_scale", "prob_output_scale")
_FLOAT_ATTENTION = "attention is computed in floats, so the scales for rounding it are not used"


def block_counts(shape: Shape, block: Shape) -> Shape:
    pairs = zip(shape, block, strict=True)
    return tuple(1 if step == WHOLE else -(-size // step) for size, step in pairs)


def take_scale(
    module: StoredModule, key: str, shape: Shape, block: Shape | None, any_axis: bool = True
) -> Plane:
    """With no `block`, the config does not say, and there is one scale or one per row.

    With `any_axis`, a column of scales may be stored as a row.
    """
    scale = module.take(key, (*FLOATS, *_EXPONENTS))
    if block is None:
        block = PER_TENSOR if math.prod(scale.shape) == 1 else PER_ROW
    counts = block_counts(shape, block)
    fits = [size for size in scale.shape if size != 1] == [size for size in counts if size != 1]
    is_transposed = len(scale.shape) == len(counts) and scale.shape != counts
    if not fits or (is_transposed and not any_axis):
        module.refuse(f"has {key} of the shape {list(scale.shape)}, not {list(counts)}")
    if scale.dtype in _EXPONENTS:
        scale = scale.map(lambda data: data.view(torch.float8_e8m0fnu).float(), dtype=torch.float32)
    return scale.map(lambda data: data.reshape(counts), counts)


def scaled_weight(codes: Plane, scale: Plane, block: Shape | None = None) -> PlanarQuantizedTensor:
    layout = ScaledLayout(block or (PER_TENSOR if scale.shape[-2] == 1 else PER_ROW))
    return PlanarQuantizedTensor(codes.shape, layout, {"codes": codes, "scale": scale})


def with_sign_of(codes: Plane, dtype: torch.dtype) -> Plane:
    """Between signed codes and unsigned ones, which are 128 more. Floats stay as they are."""
    if codes.dtype == dtype or codes.dtype.is_floating_point:
        return codes
    return codes.map(lambda data: (data.view(torch.uint8) ^ 128).view(dtype), dtype=dtype)


def drop_zero_point(module: StoredModule, key: str) -> None:
    """Some producers store one even for symmetric rounding."""
    if key in module and module.leaves.pop(key).planes["data"].load().float().any():
        module.refuse(f"has {key} other than 0, where only symmetric rounding is supported")


def take_quantizer(module: StoredModule, key: str, dtype: torch.dtype) -> StaticScaledQuantizer:
    scale = module.take(key, FLOATS).load()
    drop_zero_point(module, key.removesuffix("scale") + "zero_point")
    try:
        return StaticScaledQuantizer(scale=scale, dtype=dtype)
    except InputError:
        module.refuse(f"has {key} that is not positive and finite")


def read_cache_scales(module: StoredModule, dtype: torch.dtype = FP8) -> None:
    """They are stored on the attention module, or on its projections."""
    last_name = module.name.rpartition(".")[2]
    is_cached = last_name in ("k_proj", "v_proj")
    cache_keys = [*_CACHE_SCALES, "output_scale"] if is_cached else _CACHE_SCALES
    for key in cache_keys:
        if key in module:
            quantizer = take_quantizer(module, key, dtype)
            places = ["q_cache"] if is_cached else [f"{p}.q_cache" for p in _CACHE_SCALES[key]]
            module.leaves |= dict.fromkeys(places, quantizer)
    unused_keys = ["output_scale"] if last_name == "q_proj" else _ATTENTION_SCALES
    for key in unused_keys:
        if key in module:
            take_quantizer(module, key, dtype)
            module.notices.append(_FLOAT_ATTENTION)
