"""Rounds a weight to its nearest codes, on demand and a slab of rows at a time."""

from collections.abc import Callable, Mapping, Sequence

import torch

from sharktank_like.bundle.scheme_catalog import MXFP4, NVFP4, Scheme
from sharktank_like.quantization.fp4_rounding import round_to_mxfp4, round_to_nvfp4
from sharktank_like.quantization.grids import Grid, GridFitter, fits_f16_scales, layout_for
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.packing import pack_bits, packed_size
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    MXFP4Quantizer,
    NVFP4Quantizer,
    Quantizer,
    StaticScaledQuantizer,
    block_amax,
    encode,
    global_scale_for,
    scale_for,
)
from sharktank_like.types.tensors import InferenceTensor, Leaf


def round_weight(
    weight: InferenceTensor, scheme: Scheme, peers: Sequence[InferenceTensor] = ()
) -> PlanarQuantizedTensor:
    """Each matrix of a stack of experts has scales of its own.

    `peers` are the weights that multiply the same input, with which it shares a global scale.
    """
    if scheme.is_grouped:
        return _round_in_groups(weight, scheme)
    if scheme.codes == MXFP4:
        return round_to_mxfp4(weight)
    if scheme.codes == NVFP4:
        return round_to_nvfp4(weight, peers)
    if scheme.block_size:
        return _round_in_squares(weight, parse_dtype(scheme.codes), scheme.block_size)
    return _round_scaled(weight, parse_dtype(scheme.codes), scheme.weights_per_channel)


def rounded_node(
    leaves: Mapping[str, Leaf], scheme: Scheme, peers: Sequence[InferenceTensor] = ()
) -> dict[str, Leaf]:
    """A linear node's leaves, with its weight rounded and any dynamic quantizer added."""
    weight, quantizer = leaves["weight"], dynamic_quantizer(scheme)
    assert isinstance(weight, InferenceTensor)
    rounded = {**leaves, "weight": round_weight(weight, scheme, peers)}
    return rounded if quantizer is None else {**rounded, "q_input": quantizer}


def dynamic_quantizer(scheme: Scheme) -> Quantizer | None:
    if scheme.inputs is None or scheme.inputs == "static":
        return None
    if scheme.inputs != "block":
        return DynamicScaledQuantizer(dtype=parse_dtype(scheme.codes), per=scheme.inputs)
    if scheme.block_size:
        return BlockQuantizer(scheme.block_size, dtype=parse_dtype(scheme.codes))
    return MXFP4Quantizer()


def input_quantizer(scheme: Scheme, amax: torch.Tensor) -> Quantizer | None:
    """For inputs that reach `amax`."""
    if scheme.inputs != "static":
        return dynamic_quantizer(scheme)
    if scheme.codes == NVFP4:
        return NVFP4Quantizer(scale=global_scale_for(amax))
    dtype = parse_dtype(scheme.codes)
    return StaticScaledQuantizer(scale=scale_for(amax, dtype), dtype=dtype)


def grouped_tensor(codes: torch.Tensor, grid: Grid, fitter: GridFitter) -> PlanarQuantizedTensor:
    planes = {
        "codes": pack_bits(codes, fitter.layout.bits),
        "scale": grid.scale[..., 0].to(fitter.scale_dtype),
    }
    if fitter.layout.has_zero:
        planes["zero"] = grid.zero[..., 0].to(torch.uint8)
    on_host = {key: plane.cpu() for key, plane in planes.items()}
    return PlanarQuantizedTensor(codes.shape, fitter.layout, on_host)


def _round_scaled(
    weight: InferenceTensor, dtype: torch.dtype, per_channel: bool
) -> PlanarQuantizedTensor:
    def compute_scale() -> torch.Tensor:
        amax = torch.cat([slab.abs().amax(-1, keepdim=True) for _, slab in weight.slabs()])
        return scale_for(amax if per_channel else amax.amax(-2, keepdim=True), dtype)

    def compute_codes() -> torch.Tensor:
        codes = torch.empty(weight.shape, dtype=dtype)
        scales = scale.load().expand(*weight.shape[:-1], 1)
        for rows, slab in weight.slabs():
            codes[rows] = encode(slab, scales[rows], dtype)
        return codes

    scale_shape = (*weight.shape[:-2], weight.shape[-2] if per_channel else 1, 1)
    scale = Plane(scale_shape, torch.float32, compute_scale, guarded=True).cached()
    codes = Plane(weight.shape, dtype, compute_codes, guarded=True)
    layout = ScaledLayout((1 if per_channel else WHOLE, WHOLE))
    return PlanarQuantizedTensor(weight.shape, layout, {"codes": codes, "scale": scale})


def _round_in_squares(
    weight: InferenceTensor, dtype: torch.dtype, size: int
) -> PlanarQuantizedTensor:
    *stack, rows, columns = weight.shape

    def compute_scale() -> torch.Tensor:
        per_row = torch.cat([block_amax(slab, size) for _, slab in weight.slabs()])
        return scale_for(block_amax(per_row.mT, size).mT.contiguous(), dtype)

    def compute_codes() -> torch.Tensor:
        codes = torch.empty(weight.shape, dtype=dtype)
        scales = scale.load().repeat_interleave(size, -2)[..., :rows, :]
        for part, slab in weight.slabs():
            spread = scales[part].repeat_interleave(size, -1)[..., :columns]
            codes[part] = encode(slab, spread, dtype)
        return codes

    scale_shape = (*stack, -(-rows // size), -(-columns // size))
    scale = Plane(scale_shape, torch.float32, compute_scale, guarded=True).cached()
    planes = {"codes": Plane(weight.shape, dtype, compute_codes, guarded=True), "scale": scale}
    return PlanarQuantizedTensor(weight.shape, ScaledLayout((size, size)), planes)


def _round_in_groups(weight: InferenceTensor, scheme: Scheme) -> PlanarQuantizedTensor:
    """The scales are f16, as their type is declared before the weight is read."""
    *rows, width = weight.shape
    fitter, checked = GridFitter(layout_for(scheme, width), torch.float16), False

    def plane(
        part: Callable[[torch.Tensor, Grid], torch.Tensor], columns: int, dtype: torch.dtype
    ) -> Plane:
        def load() -> torch.Tensor:  # not kept: for a whole model, even the scales are large
            nonlocal checked
            if not checked:
                _check_range(weight, scheme)
                checked = True
            slabs = (slab.float() for _, slab in weight.slabs())
            return torch.cat([part(slab, fitter.spanning(slab)).to(dtype) for slab in slabs])

        return Plane((*rows, columns), dtype, load, guarded=True)

    def packed_codes(slab: torch.Tensor, grid: Grid) -> torch.Tensor:
        return pack_bits(fitter.codes(slab, grid), fitter.layout.bits)

    groups = -(-width // fitter.group_size(width))
    planes = {
        "codes": plane(packed_codes, packed_size(width, fitter.layout.bits), torch.uint8),
        "scale": plane(lambda _, grid: grid.scale[..., 0], groups, torch.float16),
    }
    if fitter.layout.has_zero:
        planes["zero"] = plane(lambda _, grid: grid.zero[..., 0], groups, torch.uint8)
    return PlanarQuantizedTensor(weight.shape, fitter.layout, planes)


def _check_range(weight: InferenceTensor, scheme: Scheme) -> None:
    amax = max(float(slab.abs().amax()) for _, slab in weight.slabs())
    if fits_f16_scales(amax):
        return
    problem = f"the largest value of {weight.name} is {amax:.3g}"
    remedy = "exclude it, or use awq or gptq, which store f32 scales where they must"
    if amax > 1:
        raise InputError(f"{problem}, which overflows {scheme.codes}'s f16 scales; {remedy}")
    notice(f"{problem}, so {scheme.codes}'s f16 scales are coarse for it; {remedy}")
