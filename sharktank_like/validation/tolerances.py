"""How differences are measured, and how large they may be."""

import math

import torch

from sharktank_like.validation.report import F32_TOLERANCE


def tolerance_for(dtype: torch.dtype) -> float:
    """A 16-bit result may round the other way, even in the element that dominates its row."""
    is_16_bit_float = dtype.is_floating_point and dtype.itemsize == 2
    return 1.5 * torch.finfo(dtype).eps if is_16_bit_float else F32_TOLERANCE


def worst_error(got: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest ‖got - reference‖ / ‖reference‖ of any row, so that no token hides another."""
    got, reference = got.double(), reference.double()
    difference = (got - reference).norm(dim=-1)
    errors = (difference / reference.norm(dim=-1)).where(difference != 0, 0)
    return errors.nan_to_num(math.inf, math.inf).max().item() if errors.numel() else 0.0


def unwritten_cache(shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
    """NaN, or a code that is never stored, shows up any stray read or write."""
    return torch.tensor(math.nan if dtype.is_floating_point else -128.0).to(dtype).repeat(shape)


def cache_error(got: torch.Tensor, reference: torch.Tensor) -> float:
    """The same slots must have been written, with the same."""
    got, reference = got.float().flatten(1), reference.float().flatten(1)
    if got.view(torch.int32).equal(reference.view(torch.int32)):  # the usual case, and quick
        return 0.0
    if not got.isnan().equal(reference.isnan()):
        return math.inf
    return worst_error(got.nan_to_num(0), reference.nan_to_num(0))
