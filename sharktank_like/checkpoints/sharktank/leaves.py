"""sharktank's tensors and quantizers, in our layouts."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from sharktank_like.checkpoints.quantized.scales import with_sign_of
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.layouts import WHOLE, GroupedLayout, ScaledLayout
from sharktank_like.types.packing import packed_size, unpack_bits
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.quantizers import DynamicScaledQuantizer, StaticScaledQuantizer
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

Planes = Mapping[str, Plane]
Options = Mapping[str, Any]


def read_leaf(name: str, record: Options, planes: Planes) -> Leaf:
    kind = record["type_name"]
    if kind == "PrimitiveTensor":
        return PrimitiveTensor(planes[""])
    if kind == "DynamicScaledQuantizer":
        return DynamicScaledQuantizer(dtype=parse_dtype(record["dtype"]), per="tensor")
    if kind == "StaticScaledQuantizer":
        if "offset" in planes or record.get("axis") not in (None, -1):
            raise InputError(f"{name} is a quantizer with an offset or with scales along an axis")
        scale = planes["rscale"].load() if "rscale" in planes else 1 / planes["scale"].load()
        return StaticScaledQuantizer(scale=scale, dtype=parse_dtype(record["dtype"]))
    layout = record["layout_type"] if kind == "PlanarQuantizedTensor" else kind
    if layout not in _LAYOUTS:
        raise InputError(f"{name} is a {layout}, which is not supported")
    return _LAYOUTS[layout](name, tuple(record["shape"]), planes, record.get("layout_metadata", {}))


def _tensor_scaled(name: str, shape: Shape, planes: Planes, options: Options) -> Leaf:
    """`(qs - m) * d`, where `d` and `m` broadcast."""
    codes, counts = planes["qs"], ((1,) * len(shape) + planes["d"].shape)[-len(shape) :]
    if "m" not in planes or not planes["m"].load().float().any():
        layout = ScaledLayout(tuple(WHOLE if count == 1 else 1 for count in counts))
        ours = {"codes": codes, "scale": _reshaped(planes["d"], counts, name)}
        return PlanarQuantizedTensor(shape, layout, ours, name=name)
    is_signed, zeros = codes.dtype == torch.int8, planes["m"].load().float()
    zeros = zeros + 128 * is_signed
    is_whole = zeros.equal(zeros.round().clamp(0, 255)) and zeros.shape == planes["d"].shape
    if codes.dtype not in (torch.int8, torch.uint8) or counts[-1] != 1 or not is_whole:
        raise InputError(f"{name} has offsets other than a whole number for each row of bytes")
    rows = (*shape[:-1], 1)
    ours = {
        "codes": with_sign_of(codes, torch.uint8),
        "scale": planes["d"].map(lambda data: data.reshape(counts).expand(rows), rows),
        "zero": Plane.of(zeros.byte().reshape(counts).expand(rows)),
    }
    return PlanarQuantizedTensor(shape, GroupedLayout(8, WHOLE, has_zero=True), ours, name=name)


def _block_scaled(name: str, shape: Shape, planes: Planes, options: Options) -> Leaf:
    """`d * qs + m`."""
    group, codes = planes["qs"].shape[-1], _reshaped(planes["qs"], shape, name)
    factors = _factors(planes, (*shape[:-1], shape[-1] // group), name)
    if "m" not in planes and codes.dtype != torch.uint8:
        layout = ScaledLayout((1, group))
        return PlanarQuantizedTensor(shape, layout, {"codes": codes, **factors}, name=name)
    if codes.dtype not in (torch.int8, torch.uint8):
        raise InputError(f"{name} has offsets, and codes that are not integers of one byte")
    grouped = GroupedLayout(8, group, 128 * (codes.dtype == torch.int8), has_offset="m" in planes)
    codes = with_sign_of(codes, torch.uint8)
    return PlanarQuantizedTensor(shape, grouped, {"codes": codes, **factors}, name=name)


def _block_scaled_i4(name: str, shape: Shape, planes: Planes, options: Options) -> Leaf:
    group, is_signed = 2 * planes["qs"].shape[-1], bool(options.get("signed"))
    codes = _nibbles(planes["qs"], shape, name)
    if is_signed:
        codes = codes.map(lambda data: data ^ 0x88)
    layout = GroupedLayout(4, group, 8 * is_signed, has_offset="m" in planes)
    factors = _factors(planes, (*shape[:-1], shape[-1] // group), name)
    return PlanarQuantizedTensor(shape, layout, {"codes": codes, **factors}, name=name)


def _super_block(name: str, shape: Shape, planes: Planes, options: Options) -> Leaf:
    """GGUF's Q4_K, with the 6 bits of each factor in two planes."""
    *rows, inputs = shape

    def factors(key: str) -> Plane:
        low = _reshaped(planes[f"{key}_low"], (*rows, inputs // 64), name)
        high = _reshaped(planes[f"{key}_high"], (*rows, inputs // 128), name)

        def join(data: torch.Tensor) -> torch.Tensor:
            top = unpack_bits(high.load().view(torch.uint8), 2, inputs // 32)
            return (unpack_bits(data.view(torch.uint8), 4, inputs // 32) | top << 4).to(torch.int8)

        return low.map(join, (*rows, inputs // 32), torch.int8)

    ours = {
        "codes": _nibbles(planes["qs"], shape, name),
        "scale": factors("sb_scales"),
        "offset": factors("sb_mins"),
        "super_scale": _reshaped(planes["d"], (*rows, inputs // 256), name),
        "super_offset": _reshaped(planes["dmin"], (*rows, inputs // 256), name).map(torch.neg),
    }
    layout = GroupedLayout(4, 32, has_offset=True, supergroup=256)
    return PlanarQuantizedTensor(shape, layout, ours, name=name)


_LAYOUTS: dict[str, Callable[[str, Shape, Planes, Options], Leaf]] = {
    "TensorScaledLayout": _tensor_scaled,
    "BlockScaledLayout": _block_scaled,
    "BlockScaledI4Layout": _block_scaled_i4,
    "SuperBlockOffsetScaled_4_6_Layout": _super_block,
}


def _factors(planes: Planes, counts: Shape, name: str) -> dict[str, Plane]:
    keys = {"d": "scale", "m": "offset"} if "m" in planes else {"d": "scale"}
    return {ours: _reshaped(planes[theirs], counts, name) for theirs, ours in keys.items()}


def _nibbles(stored: Plane, shape: Shape, name: str) -> Plane:
    """The even code is the low one, as in ours, but our rows end on a multiple of 8 codes."""
    rows = _reshaped(stored, (*shape[:-1], shape[-1] // 2), name)
    size = packed_size(shape[-1], 4)
    rows = rows.map(lambda data: data.view(torch.uint8), dtype=torch.uint8)
    if size == rows.shape[-1]:
        return rows
    return rows.map(lambda data: pad(data, (0, size - data.shape[-1])), (*shape[:-1], size))


def _reshaped(plane: Plane, shape: Shape, name: str) -> Plane:
    if math.prod(plane.shape) != math.prod(shape):
        raise InputError(f"{name} has a plane of the shape {list(plane.shape)}, which does not fit")
    return plane.map(lambda data: data.reshape(shape), shape)
