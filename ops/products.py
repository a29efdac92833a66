"""Ops that read a weight matrix, and the rounding of their inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from sharktank_like.ops.checks import INDICES, Check, Sizes
from sharktank_like.ops.paging import Batch
from sharktank_like.ops.registry import op
from sharktank_like.types.quantizers import BlockQuantizer, Quantizer, nearest_codes
from sharktank_like.types.tensors import InferenceTensor


def _check_embedding(check: Check, tokens: Any, table: Any, dtype: Any, **_: Any) -> None:
    check.axes("tokens", check.tensor("tokens", tokens, INDICES), 1)
    check.require(not tokens.dtype.is_floating_point, f"tokens are {tokens.dtype}, not integers")
    check.axes("table", check.weight("table", table), 2, 2)
    check.dtype(dtype)


@op(_check_embedding)
def embedding(
    tokens: torch.Tensor, table: InferenceTensor, dtype: torch.dtype, first_token: int = 0
) -> torch.Tensor:
    """`table` has the rows from `first_token` on. Any other token gets zeros."""
    rows = tokens.flatten() - first_token
    present = rows.clamp(0, table.shape[0] - 1)
    values = table.decode_rows(present).to(dtype).where((rows == present)[:, None], 0)
    return values.unflatten(0, tokens.shape)


def _check_amax(check: Check, x: Any, batch: Any = None) -> None:
    sizes = check.tensor("x", x)
    if batch is not None:
        check.batch(batch, sizes, 3, 4)


@op(_check_amax)
def amax(x: torch.Tensor, batch: Batch | None = None) -> torch.Tensor:
    """The largest magnitude in `x`, as f32 of shape [1]. With `batch`, padding is left out."""
    largest = x.abs().amax(-1).float()
    if batch is not None:
        largest = largest.reshape(*x.shape[:2], -1).where(batch.live(x.shape[1])[..., None], 0)
    return largest.amax().reshape(1)


@op(_check_amax)
def token_amax(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each token, as f32 of shape [..., 1]."""
    return x.abs().amax(-1, keepdim=True).float()


def _check_quantize(check: Check, x: Any, quantizer: Any, amax: Any) -> None:
    sizes = check.tensor("x", x)
    check.require(isinstance(quantizer, Quantizer), f"{quantizer!r} is not a quantizer")
    if (count := getattr(quantizer, "scale_count", 1)) > 1:
        check.require(sizes[-1] % count == 0, f"{count} scales do not divide x, which is {sizes}")
        check.for_export(False, f"kernels round an input with one static scale, not {count}")
    if amax is not None:
        cause = "a quantizer of blocks takes no amax, as each block has its own"
        check.require(not isinstance(quantizer, BlockQuantizer), cause)
        given = check.tensor("amax", amax, [torch.float32])
        check.fits("amax", given, sizes, [1], [*sizes[:-1], 1])


@op(_check_quantize)
def quantize(
    x: torch.Tensor, quantizer: Quantizer, amax: torch.Tensor | None = None
) -> torch.Tensor:
    """Rounds `x` to the quantizer's codes, and returns the f32 values that they stand for."""
    scale = quantizer.scale_of(x, amax)
    return nearest_codes(x, scale, quantizer.dtype) * scale


def check_product(
    check: Check, x: Any, weights: Any, axes: int, quantizer: Any, amax: Any, dtype: Any
) -> Sizes:
    """Returns the leading sizes of `x`."""
    *rows, width = check.axes("x", check.tensor("x", x), 1)
    for weight in weights:
        sizes = check.axes("a weight", check.weight("a weight", weight), axes, axes)
        check.require(sizes[-1] == width, f"x has {width} channels, and a weight is {sizes}")
        check.for_export(weight.storage == weights[0].storage, "the weights are not stored alike")
    check.for_export(len(weights) > 0, "there are no weights")
    if quantizer is not None:
        _check_quantize(check, x, quantizer, amax)
    check.dtype(dtype or x.dtype)
    return rows


def _check_fused_linear(check: Check, x: Any, weights: Any, biases: Any, **rest: Any) -> None:
    rows = check_product(check, x, weights, 2, **rest)
    check.require(len(biases) == len(weights), f"{len(biases)} biases for {len(weights)} weights")
    for weight, bias in zip(weights, biases, strict=True):
        if bias is not None:
            count = weight.shape[0]
            check.fits("a bias", check.weight("a bias", bias), [*rows, count], [count], [1], [])


@op(_check_fused_linear)
def fused_linear(
    x: torch.Tensor,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None = None,
    amax: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> list[torch.Tensor]:
    """`quantize(x) @ weight.T + bias` for each of several weights that are stored alike.

    The arithmetic is f32. Results are rounded to `dtype`, by default that of `x`.
    """
    inputs = x.float() if quantizer is None else quantize(x, quantizer, amax)
    results = []
    for weight, bias in zip(weights, biases, strict=True):
        y = torch.cat([_product(inputs, slab.float()) for _, slab in weight.slabs()], -1)
        results.append((y if bias is None else y + bias.dequantize()).to(dtype or x.dtype))
    return results


def _product(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`x @ matrix.T`. For a few rows, a CPU's BLAS is faster with them second."""
    rows = math.prod(x.shape[:-1])
    if x.is_cpu and isinstance(rows, int) and 4 <= rows <= 64:
        return (matrix @ x.flatten(0, -2).T).T.contiguous().unflatten(0, x.shape[:-1])
    return x @ matrix.T


def linear(
    x: torch.Tensor,
    weight: InferenceTensor,
    bias: InferenceTensor | None = None,
    quantizer: Quantizer | None = None,
) -> torch.Tensor:
    """`fused_linear` for one weight."""
    return fused_linear(x, [weight], [bias], quantizer)[0]
