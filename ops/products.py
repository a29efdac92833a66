"""Ops that read a weight matrix, and the rounding of their inputs."""

from collections.abc import Sequence

import torch

from sharktank_like.ops.paging import Batch
from sharktank_like.ops.registry import Op
from sharktank_like.types.dtypes import as_float32
from sharktank_like.types.quantizers import Quantizer, encode
from sharktank_like.types.tensors import InferenceTensor


@Op
def embedding(
    tokens: torch.Tensor, table: InferenceTensor, dtype: torch.dtype, first_token: int = 0
) -> torch.Tensor:
    """`table` has the rows from `first_token` on. Any other token gets zeros."""
    rows = tokens.flatten() - first_token
    present = rows.clamp(0, table.shape[0] - 1)
    values = table.decode_rows(present).to(dtype).where((rows == present)[:, None], 0)
    return values.unflatten(0, tokens.shape)


@Op
def amax(x: torch.Tensor, batch: Batch | None = None) -> torch.Tensor:
    """The largest magnitude in `x`, as f32 of shape [1]. With `batch`, padding is left out."""
    largest = x.abs().amax(-1).float()
    if batch is not None:
        largest = largest.reshape(*x.shape[:2], -1).where(batch.live(x.shape[1])[..., None], 0)
    return largest.amax().reshape(1)


@Op
def token_amax(x: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each token, as f32 of shape [..., 1]."""
    return x.abs().amax(-1, keepdim=True).float()


@Op
def quantize(
    x: torch.Tensor, quantizer: Quantizer, amax: torch.Tensor | None = None
) -> torch.Tensor:
    """Rounds `x` to the quantizer's codes, and returns the f32 values that they stand for."""
    scale = quantizer.scale_of(x, amax)
    return as_float32(encode(x, scale, quantizer.dtype)) * scale


@Op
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
        y = torch.cat([inputs @ slab.float().T for _, slab in weight.slabs()], -1)
        results.append((y if bias is None else y + bias.dequantize()).to(dtype or x.dtype))
    return results


def linear(
    x: torch.Tensor,
    weight: InferenceTensor,
    bias: InferenceTensor | None = None,
    quantizer: Quantizer | None = None,
) -> torch.Tensor:
    """`fused_linear` for one weight."""
    return fused_linear(x, [weight], [bias], quantizer)[0]
