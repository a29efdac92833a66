"""The kernels that read a weight matrix: products, experts' products, and the embedding."""

from collections.abc import Sequence
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.arithmetic import Arithmetic, FloatArithmetic
from sharktank_like.ops.kernels.cpu.dispatch import per_row
from sharktank_like.ops.kernels.cpu.integers import (
    IntegerArithmetic,
    has_integer_product,
    takes_blocks,
)
from sharktank_like.ops.kernels.cpu.packed import PackedPanels, as_grouped
from sharktank_like.ops.kernels.cpu.pairs import PairArithmetic, PairPanels, has_pair_product
from sharktank_like.ops.kernels.cpu.panels import (
    QUAD,
    DensePanels,
    FloatPanels,
    Panels,
    Strip,
    is_dense,
)
from sharktank_like.ops.kernels.cpu.product import Product
from sharktank_like.ops.kernels.cpu.tokenwise import elementwise
from sharktank_like.ops.kernels.shared.channels import PANEL, for_experts, has_known_layout
from sharktank_like.ops.registry import Target
from sharktank_like.types.quantizers import BlockQuantizer, Quantizer
from sharktank_like.types.tensors import InferenceTensor

_DECODE_MOST_TOKENS = 8
_DECODED = "no kernel reads groups of this size, so they are slow and large, decoded at export"
_FORMS = {
    **dict.fromkeys(["vector_decode", "int8_decode", "pairs_decode"]),
    **dict.fromkeys(["vector_prefill", "int8_prefill", "pairs_prefill"]),
    "decoded_to_f32": _DECODED,
}


def _is_decode(x: Symbol, experts: Symbol | None) -> bool:
    rows_per_token = experts.width if experts else 1
    return x.fixed_rows is not None and x.fixed_rows <= _DECODE_MOST_TOKENS * rows_per_token


def _is_readable(weight: InferenceTensor) -> bool:
    return is_dense(weight) or as_grouped(weight) is not None


def _kind(target: Target, weight: InferenceTensor, quantizer: Quantizer | None) -> str:
    if quantizer is None:
        return "vector"
    if quantizer.dtype == torch.int8:
        fits = has_integer_product(target, weight) and takes_blocks(weight, quantizer)
        return "int8" if fits else "vector"
    is_per_row = not isinstance(quantizer, BlockQuantizer)
    return "pairs" if is_per_row and has_pair_product(target, weight, quantizer) else "vector"


def _form(
    target: Target,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    quantizer: Quantizer | None,
    experts: Symbol | None = None,
    **_: Any,
) -> str | None:
    if not has_known_layout(weights[0]):
        return None
    kind = _kind(target, weights[0], quantizer)
    phase = "decode" if _is_decode(x, experts) else "prefill"
    return f"{kind}_{phase}" if _is_readable(weights[0]) else "decoded_to_f32"


@ops.fused_linear.kernel_forms("cpu", _form, _FORMS)
def fused_linear(
    trace: Trace,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None,
    amax: Symbol | None,
    dtype: torch.dtype | None,
    experts: Symbol | None = None,
) -> list[Symbol]:
    """One product for all the weights, unless each has a column index of its own."""
    layout, kind = as_grouped(weights[0]), _kind(trace.target, weights[0], quantizer)
    dtype, rows = dtype or x.dtype, x.fixed_rows if _is_decode(x, experts) else None
    if quantizer is not None and kind == "vector":
        x = trace.apply(ops.quantize, x, quantizer, amax)
    results: list[Symbol] = []
    together = 1 if layout and layout.has_index else len(weights)
    for first in range(0, len(weights), together):
        arithmetic = _arithmetic(kind, trace, weights[first : first + together], quantizer, amax)
        panels = arithmetic.panels
        y = trace.new((*x.shape[:-1], panels.channels.count), torch.float32)
        inputs, own_biases = _padded(x, panels), panels.channels.biases(trace, biases[first:])
        product = Product(arithmetic, inputs, own_biases, y)
        if experts and rows:
            product.decode_experts(rows, experts, weights[0].shape[0])
        elif experts:
            product.prefill_experts(x.count_rows(), experts, weights[0].shape[0])
        elif rows:
            product.decode(rows)
        else:
            product.prefill(x.count_rows())
        y = y if y.dtype == dtype else elementwise("convert", lambda v: v, dtype, y)
        results += panels.channels.split(y)
    return results


ops.expert_linear.kernel_forms("cpu", _form, _FORMS)(for_experts(fused_linear))


@ops.embedding.kernel(
    "cpu",
    "decoded_to_f32",
    priority=-1,
    accepts=lambda target, table, **_: has_known_layout(table),
    drawback=_DECODED,
)
@ops.embedding.kernel("cpu", accepts=lambda target, table, **_: _is_readable(table))
def panel_lookup(
    trace: Trace, tokens: Symbol, table: InferenceTensor, dtype: torch.dtype, first_token: int
) -> Symbol:
    """Reads the table as a product would, so that one that is tied to the head is stored once."""
    panels = _panels(trace, [table])
    result = trace.new((*tokens.shape, panels.depth), dtype)
    with per_row(trace, "embedding", result) as (code, row):
        wanted = code.read(tokens).load(row) - first_token
        token = wanted.at_least(0).at_most(table.shape[0] - 1)
        scale = 1 if panels.scales is None else code.read(panels.scales).load(token)
        channel = Strip(code, token // PANEL, token % PANEL, lanes=0)
        for k, quad in panels.quads(channel, 0, panels.depth):
            for column in range(QUAD):
                value = token.equals(wanted).select(quad(column) * scale, 0)
                code.write(result).row(row).store(k + column, value)
    return trace.compact(result.narrow(panels.lead, table.shape[1]))


def _arithmetic(
    kind: str,
    trace: Trace,
    weights: Sequence[InferenceTensor],
    quantizer: Quantizer | None,
    amax: Symbol | None,
) -> Arithmetic:
    if quantizer is None or kind == "vector":
        return FloatArithmetic(_panels(trace, weights))
    if kind == "int8":
        return IntegerArithmetic(PackedPanels(trace, weights), quantizer, amax)
    is_fp8 = weights[0].dtype.itemsize == 1
    panels = DensePanels(trace, weights) if is_fp8 else PairPanels(trace, weights)
    return PairArithmetic(panels, quantizer, amax)


def _panels(trace: Trace, weights: Sequence[InferenceTensor]) -> FloatPanels:
    is_packed = not is_dense(weights[0]) and as_grouped(weights[0]) is not None
    return PackedPanels(trace, weights) if is_packed else DensePanels(trace, weights)


def _padded(x: Symbol, panels: Panels) -> Symbol:
    """With zeros where the panels have padding."""
    if x.width == panels.depth:
        return x
    result = x.trace.new((*x.shape[:-1], panels.depth), torch.float32)
    with per_row(x.trace, "pad", x) as (code, row):
        source, output = code.read(x).row(row), code.write(result).row(row)
        for column, lanes in code.chunks(panels.depth, code.lanes):
            output.store(column, code.constant(0, "f32", lanes))
        for column, lanes in code.chunks(x.width, code.lanes):
            output.store(column + panels.lead, source.load(column, lanes))
    return result
