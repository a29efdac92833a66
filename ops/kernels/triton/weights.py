"""How weights lie in memory for the Triton kernels, as the arguments that describe them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.gpu.weights import DEPTH_MULTIPLE, Stacked, is_grouped, to_fnuz
from sharktank_like.ops.kernels.shared.channels import Channels, is_fp4, pad_columns, round_up
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.fp4 import FP4
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor

_FIELDS = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 7: (8, 0), 8: (8, 0)}
"""A code's low and high bits lie in planes of their own, so that none straddles two words."""
_LOAD_BITS = 128


@dataclass(frozen=True)
class Matrix:
    """Some weights, one below another."""

    channels: Channels
    dtype: torch.dtype
    """Of the stored elements."""
    unit: int
    """This many neighbours in a row come in one load, and share their scales."""
    arguments: dict[str, Any]


def shared_columns(weight: InferenceTensor) -> int:
    """The size of the runs, counted from its first column, that share their scale. 0 is all."""
    if not isinstance(weight, PlanarQuantizedTensor) or not is_grouped(weight):
        return 0
    return math.gcd(weight.layout.planes()["scale"].block[-1], weight.origin[-1])


def laid_out(
    trace: Trace, weights: Sequence[InferenceTensor], floats: torch.dtype, *, as_codes: bool = False
) -> list[Matrix]:
    """With `as_codes`, fp8 that is scaled in groups takes the chip's own type too."""
    grouped = [w for w in weights if isinstance(w, PlanarQuantizedTensor) and is_grouped(w)]
    if not grouped:
        return [_plain(trace, weights, floats)]
    if "group_index" in grouped[0].planes:  # each has an order of its own
        return [_grouped(trace, [weight]) for weight in grouped]
    return [_grouped(trace, grouped, as_fnuz=as_codes and "fnuz" in trace.target.features)]


def _plain(trace: Trace, weights: Sequence[InferenceTensor], floats: torch.dtype) -> Matrix:
    stacked = Stacked(trace, weights, floats)
    arguments = {
        "codes": stacked.matrix,
        "channel_scales": stacked.scales(of_codes=True),
        "INPUTS": weights[0].shape[-1],
        "DEPTH": stacked.depth,
        "CODES": dtype_name(stacked.dtype),
    }
    unit = _LOAD_BITS // (8 * stacked.dtype.itemsize)
    return Matrix(stacked.channels, stacked.dtype, unit, arguments)


def _grouped(
    trace: Trace, weights: Sequence[PlanarQuantizedTensor], *, as_fnuz: bool = False
) -> Matrix:
    first, channels = weights[0], Channels.of(weights)
    layout, inputs, origin = first.layout, first.shape[-1], first.origin[-1]
    depth = round_up(inputs, DEPTH_MULTIPLE)
    stack = functools.partial(_stack_planes, trace, weights)
    arguments: dict[str, Any] = {
        key: stack(key)
        for key in first.planes
        if key not in ("codes", "group_index", "global_scale")
    }
    arguments["SCALES"] = dtype_name(first.planes["scale"].dtype)
    if isinstance(layout, GroupedLayout):
        bits, high_bits = _FIELDS[layout.bits]
        codes = _code_words(trace, weights, depth, 0, bits)
        arguments |= {"BITS": bits, "CENTER": layout.center, "SUPERGROUP": layout.supergroup}
        if high_bits:
            high = _code_words(trace, weights, depth, bits, high_bits)
            arguments |= {"high_bits": high, "HIGH_BITS": high_bits}
    elif is_fp4(first):  # in bytes, which is how matrix instructions take them
        bits, codes = 4, _code_words(trace, weights, depth, 0, 4, torch.uint8)
        arguments |= {"BITS": bits, "CODES": dtype_name(FP4)}
        arguments["channel_scales"] = channels.global_scales(trace, weights)
    else:
        bits, codes = 8, stack("codes", depth, as_fnuz=as_fnuz)
        arguments["CODES"] = dtype_name(codes.dtype)
    group = layout.planes()["scale"].block[-1] or depth
    unit = math.gcd(group, origin, _LOAD_BITS // bits, DEPTH_MULTIPLE)
    if "group_index" in first.planes:
        index = trace.parameter("group_index", lambda weight: weight.planes["group_index"], first)
        unit, arguments["group_index"] = 1, index
    sizes = {"INPUTS": inputs, "DEPTH": depth, "GROUP": group, "GROUPS": arguments["scale"].width}
    arguments |= sizes | {"codes": codes, "ORIGIN": origin}
    return Matrix(channels, codes.dtype, unit, arguments)


def _stack_planes(
    trace: Trace,
    weights: Sequence[PlanarQuantizedTensor],
    key: str,
    width: int | None = None,
    *,
    as_fnuz: bool = False,
) -> Symbol:
    """With a row for each channel, and no values below 8 bits."""

    def pack(*tensors: PlanarQuantizedTensor) -> Plane:
        channels, columns = Channels.of(tensors), width or tensors[0].plane_width(key)

        def load() -> torch.Tensor:
            return pad_columns(channels.stack([t.rows_of_plane(key) for t in tensors]), columns)

        shape = (*tensors[0].shape[:-2], channels.count, columns)
        plane = Plane(shape, tensors[0].planes[key].dtype, load)
        return plane.map(to_fnuz, dtype=torch.float8_e4m3fnuz) if as_fnuz else plane

    return trace.parameter("stacked.fnuz" if as_fnuz else f"stacked.{key}", pack, *weights)


def _code_words(
    trace: Trace,
    weights: Sequence[PlanarQuantizedTensor],
    depth: int,
    shift: int,
    bits: int,
    word: torch.dtype = torch.int32,
) -> Symbol:
    """`bits` of each code, from `shift` up, in words with the first code lowest."""

    def pack(*tensors: PlanarQuantizedTensor) -> Plane:
        channels = Channels.of(tensors)

        def fields(tensor: PlanarQuantizedTensor) -> torch.Tensor:
            if tensor.layout.planes()["codes"].bits == bits:
                return tensor.planes["codes"].load()
            codes = (tensor.unpacked_plane("codes") >> shift) & (2**bits - 1)
            return codes if bits == 8 else pack_bits(codes, bits)

        def load() -> torch.Tensor:
            stacked = channels.stack([fields(tensor) for tensor in tensors])
            return pad_columns(stacked, depth * bits // 8).contiguous().view(word)

        shape = (*tensors[0].shape[:-2], channels.count, depth * bits // 8 // word.itemsize)
        return Plane(shape, word, load)

    return trace.parameter(f"words.{shift}+{bits}", pack, *weights)
