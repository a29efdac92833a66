"""Matrix products, and the lookup in an embedding table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.ops.emit.mlir import Size
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, Symbol, Trace
from sharktank_like.ops.kernels.gpu.linear import FORMS, product_form
from sharktank_like.ops.kernels.shared.channels import for_experts, has_known_layout
from sharktank_like.ops.kernels.triton.chips import CHIPS, Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, strided
from sharktank_like.ops.kernels.triton.operands import (
    Operand,
    multiplies_codes,
    multiplies_fp4,
    operand_for,
)
from sharktank_like.ops.kernels.triton.programs import product, routing
from sharktank_like.ops.kernels.triton.tiles import (
    fp4_tiles,
    matrix_tiles,
    row_tiles,
    streaming_tiles,
)
from sharktank_like.ops.kernels.triton.weights import Matrix, laid_out
from sharktank_like.ops.registry import Target
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor

_OPERANDS = ELEMENT_TYPES | {
    torch.float8_e4m3fn: "fp8",
    torch.float8_e4m3fnuz: "fp8",
    torch.uint8: "fp4",
}
_FORMS = FORMS | {
    "matrix_fp4": None,
    "matrix_indexed_groups": "these weights' columns are in no order, so each looks up its own "
    "scale, which is slow",
}
_ROWS_PER_SORT_STEP = 1024
_COLUMNS_PER_LOOKUP = 256


@dataclass
class OpenProduct:
    """An open launch, which an activation or a residual may join."""

    x: Symbol
    matrix: Matrix
    stacks: int
    tiles: Tiles
    arguments: dict[str, Any]
    output: Symbol
    epilogue: dict[str, Any] = field(default_factory=dict)

    @property
    def parts(self) -> list[Symbol]:
        return self.matrix.channels.split(self.output)

    def activate(self, x: Symbol, up: Symbol | None, activation: Activation) -> Symbol | None:
        """The result, if this launch can give it."""
        operands, spans = [x] if up is None else [x, up], self.matrix.channels.spans
        if self.epilogue or operands != self.parts:
            return None
        return self._finish({"ACTIVATION": activation, "UP_START": up and spans[1].start})

    def add(self, x: Symbol, y: Symbol) -> Symbol | None:
        own, other = (x, y) if x == self.output else (y, x)
        is_alike = other.columns is None and other.dtype == own.dtype
        if self.epilogue or own != self.output or not is_alike or x == y:
            return None
        return self._finish({"residual": other}) if len(self.parts) == 1 else None

    def _finish(self, epilogue: dict[str, Any]) -> Symbol:
        y = self.x.trace.new(self.parts[0].shape, self.output.dtype)
        self.epilogue = epilogue | {"y": y, "before": self.output}
        return y

    def close(self) -> None:
        x, tiles, channels = self.x, self.tiles, self.matrix.channels.count
        arguments = self.arguments | {"y": self.output} | self.epilogue
        rows, outputs = x.count_rows(), arguments["y"].width
        row_tiles = count_tiles(rows, tiles.m)
        if "order" in arguments:  # each expert may leave a tile partly empty
            row_tiles += self.stacks - 1
        lanes = outputs * (2 if arguments.get("UP_START") else 1)
        arguments |= {
            "rows": rows,
            "OUTPUTS": outputs,
            "EXPERTS": self.stacks,
            "CHANNELS": channels,
            "UNIT": self.matrix.unit,
        }
        form = "gemv" if tiles.m == 1 else "linear"  # `compile` reads this name
        size = f"{x.fixed_rows or 'L'}x{channels}x{self.matrix.arguments['INPUTS']}"
        launch(
            x.trace,
            f"{form}_{_OPERANDS[x.dtype]}_{size}",
            product.product_kernel,
            [row_tiles, count_tiles(lanes, tiles.n)],
            tiles,
            strided("x", x) | self.matrix.arguments | arguments,
            optional="before",
        )


def _form(
    target: Target, weights: Sequence[InferenceTensor], quantizer: Quantizer | None, **rest: Any
) -> str | None:
    weight, chip = weights[0], CHIPS[target.name]
    if multiplies_fp4(chip, weight, quantizer):
        return "matrix_fp4"
    if multiplies_codes(chip, weight, quantizer) and weight.dtype.is_floating_point:
        return "matrix_fp8"
    if has_known_layout(weight) and "group_index" in weight.planes:
        return "matrix_indexed_groups"
    return product_form(target, weights=weights, quantizer=quantizer, **rest)


@ops.fused_linear.kernel_forms("triton", _form, _FORMS)
def matrix_product(
    trace: Trace,
    x: Symbol,
    weights: Sequence[InferenceTensor],
    biases: Sequence[InferenceTensor | None],
    quantizer: Quantizer | None,
    amax: Symbol | None,
    dtype: torch.dtype | None,
    experts: Symbol | None = None,
) -> list[Symbol]:
    stacks, as_codes = (
        math.prod(weights[0].shape[:-2]),
        multiplies_codes(chip_of(trace), weights[0], quantizer),
    )
    is_streamed = x.fixed_rows is not None and x.fixed_rows <= stacks
    matrices = laid_out(trace, weights, x.dtype, as_codes=as_codes)
    operand = operand_for(x, weights[0], quantizer, amax, is_streamed=is_streamed)
    arguments = dict(operand.arguments)
    if experts is not None:
        arguments |= {"experts": experts} if is_streamed else _sorted_rows(experts, stacks)

    results: list[Symbol] = []
    for matrix in matrices:
        spans = matrix.channels.spans
        width = len(spans[0]) if len(spans) == 1 else matrix.channels.count
        own = arguments | {"bias": matrix.channels.biases(trace, biases[len(results) :])}
        output = trace.new((*x.shape[:-1], width), dtype or x.dtype)
        tiles = _choose_tiles(operand, matrix, stacks, is_streamed)
        results += trace.begin(OpenProduct(operand.x, matrix, stacks, tiles, own, output)).parts
    return results


ops.expert_linear.kernel_forms("triton", _form, _FORMS)(for_experts(matrix_product))


def _choose_tiles(operand: Operand, matrix: Matrix, stacks: int, is_streamed: bool) -> Tiles:
    x, depth = operand.x, matrix.arguments["INPUTS"]
    chip, channels = chip_of(x.trace), matrix.channels.count
    rows = math.prod(size if isinstance(size, int) else TOKENS_PER_CALL for size in x.shape[:-1])
    if is_streamed:
        return streaming_tiles(chip, rows, channels, depth, matrix.unit)
    each, is_decoded = -(-rows // stacks), matrix.dtype != x.dtype
    if x.dtype == torch.uint8:
        return fp4_tiles(chip, each, stacks)
    return matrix_tiles(
        chip, each, stacks, channels, depth, x.dtype.itemsize, is_decoded, operand.step
    )


def _sorted_rows(experts: Symbol, count: int) -> dict[str, Symbol]:
    """Sorted once, for all the products of a layer."""
    trace = experts.trace
    if (experts.buffer, count) not in trace.memo:
        rows: Size = trace.product(*experts.shape)
        order, starts = trace.new(experts.shape, torch.int32), trace.new((count + 1,), torch.int32)
        results = trace.memo[experts.buffer, count] = {"order": order, "starts": starts}
        arguments = {"experts": experts, "rows": rows, "EXPERTS": count} | results
        tiles = Tiles(_ROWS_PER_SORT_STEP, 1, 1)
        launch(trace, "sort", routing.sort_kernel, [count], tiles, arguments, outputs=[*results])
    return trace.memo[experts.buffer, count]


@ops.embedding.kernel("triton", accepts=lambda target, table, **_: has_known_layout(table))
def lookup(
    trace: Trace, tokens: Symbol, table: InferenceTensor, dtype: torch.dtype, first_token: int
) -> Symbol:
    (matrix,) = laid_out(trace, [table], dtype)
    y = trace.new((*tokens.shape, table.shape[1]), dtype)
    width = matrix.arguments["DEPTH"]
    rows = y.count_rows()
    tiles = row_tiles(chip_of(trace), y.fixed_rows, width, _COLUMNS_PER_LOOKUP)
    arguments = matrix.arguments | {"tokens": tokens, "y": y, "rows": rows}
    arguments |= {"FIRST_TOKEN": first_token, "TOKENS": table.shape[0]}
    grid = [count_tiles(rows, tiles.m), count_tiles(width, tiles.k)]
    launch(trace, "embedding", product.embedding_kernel, grid, tiles, arguments)
    return y
