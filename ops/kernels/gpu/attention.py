"""Attention as two batched matrix products, which get matrix instructions on every target.

For each sequence and KV head, with S slots in its pages and its G query heads' L tokens as rows:

    scores [G * L, S] = queries [G * L, dim] x keys [S, dim]
    sums [G * L, dim] = exp(scores - largest) x values [dim, S]
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sharktank_like import ops
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import ELEMENT_TYPES, Symbol, Trace
from sharktank_like.ops.kernels.gpu.dispatch import Element, GpuDispatch, compute, reduce_rows
from sharktank_like.ops.kernels.gpu.linear import TILE_ROWS
from sharktank_like.ops.kernels.gpu.paging import Token, cached
from sharktank_like.ops.kernels.gpu.weights import DEPTH_MULTIPLE
from sharktank_like.ops.kernels.shared.attention import cache_scale, first_key, temperature_factor
from sharktank_like.ops.kernels.shared.channels import round_up
from sharktank_like.ops.kernels.shared.formulas import LOWEST
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache


@ops.paged_attention.kernel("gpu")
def matrix_attention(
    trace: Trace,
    q: Symbol,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    window: int | None,
    chunk: int | None,
    slopes: Sequence[float] | None,
    temperature: Temperature | None,
) -> Symbol:
    plan = _Plan(q, cache, batch)
    products = _multiply("attention_scores", plan.queries(), plan.keys(), [plan.depth])

    def score(code: GpuDispatch, row: Value, key: Value) -> Value:
        query = plan.query(code, row)
        position, value = query.token.position, code.at(products, row, key)
        value = value * (cache_scale(code, cache, KEYS, query.head // plan.group) * scale)
        value = value * temperature_factor(position, temperature)
        if slopes is not None:
            slope = code.item(trace.table("slopes", slopes), query.head)
            value = value - slope * (position - key).to("i32").to("f32")
        mask = (key >= first_key(position, window, chunk)) & (key <= position)
        return mask.select(value, LOWEST)

    def weight(code: GpuDispatch, row: Value, key: Value) -> Value:
        return (code.at(scores, row, key) - code.item(largest, row)).math("exp")

    *rows, slots = products.shape
    scores = compute(trace, "attention_mask", products.shape, torch.float32, score)
    largest = reduce_rows(
        trace, "attention_max", rows, slots, "max", lambda c, *at: c.at(scores, *at)
    )
    weights = compute(trace, "attention_weights", scores.shape, plan.operand_type, weight)
    totals = reduce_rows(
        trace, "attention_total", rows, slots, "sum", lambda c, *at: c.at(weights, *at)
    )
    pages = batch.page_ids.shape[1], cache.geometry.stride
    return plan.results(_multiply("attention_values", weights, plan.values(), pages), totals)


@dataclass(frozen=True)
class _Query:
    token: Token
    head: Value
    row: Value
    """In `q`."""


class _Plan:
    """Moves between the op's tensors and the products' operands, padded to whole tiles."""

    def __init__(self, q: Symbol, cache: LayerCache, batch: Batch) -> None:
        self.q, self.cache, self.batch, self.trace = q, cache, batch, q.trace
        shape = cache.geometry
        self.kv_heads, self.dim = shape.kv_head_count, shape.head_dim
        self.group = q.width // self.dim // self.kv_heads
        self.count = self.trace.product(q.shape[0], self.kv_heads)
        rows = self.trace.product(self.group, q.shape[1])
        self.rows = round_up(rows, TILE_ROWS) if isinstance(rows, int) else rows
        self.slots = self.trace.product(batch.page_ids.shape[1], shape.stride)
        self.depth = round_up(self.dim, DEPTH_MULTIPLE)
        holds_both = cache.quantizers or cache.pages.dtype == q.dtype
        self.operand_type = q.dtype if holds_both else torch.float32

    def query(self, code: GpuDispatch, row: Value) -> _Query:
        length, rows = code.size(self.q.shape[1]), code.size(self.rows)
        sequence, kv_head = row // rows // self.kv_heads, row // rows % self.kv_heads
        head = kv_head * self.group + (row % rows // length).at_most(self.group - 1)
        number = row % rows % length
        token = Token.new(code, self.batch, sequence, number)
        return _Query(token, head, sequence * length + number)

    def queries(self) -> Symbol:
        def element(code: GpuDispatch, row: Value, channel: Value) -> Value:
            query = self.query(code, row)
            column = query.head * self.dim + channel.at_most(self.dim - 1)
            return (channel < self.dim).select(code.at(self.q, query.row, column), 0)

        return self._operand("attention_queries", self.rows, self.depth, element)

    def keys(self) -> Symbol:
        def element(code: GpuDispatch, row: Value, channel: Value) -> Value:
            slots = code.size(self.slots)
            return self._cached(code, KEYS, row // slots, row % slots, channel)

        return self._operand("attention_keys", self.slots, self.depth, element)

    def values(self) -> Symbol:
        def element(code: GpuDispatch, row: Value, slot: Value) -> Value:
            return self._cached(code, VALUES, row // self.depth, slot, row % self.depth)

        return self._operand("attention_gather", self.depth, self.slots, element)

    def results(self, sums: Symbol, totals: Symbol) -> Symbol:
        def element(code: GpuDispatch, row: Value, column: Value) -> Value:
            token, length = Token.of_row(code, self.batch, self.q, row), code.size(self.q.shape[1])
            kv_head, head = column // self.dim // self.group, column // self.dim % self.group
            first = (token.sequence * self.kv_heads + kv_head) * code.size(self.rows)
            own = first + head * length + row % length
            mean = code.at(sums, own, column % self.dim) / code.item(totals, own)
            return token.is_live.select(mean * cache_scale(code, self.cache, VALUES, kv_head), 0)

        return compute(self.trace, "attention_result", self.q.shape, self.q.dtype, element)

    def _operand(self, name: str, rows: Size, columns: Size, element: Element) -> Symbol:
        return compute(self.trace, name, (self.count, rows, columns), self.operand_type, element)

    def _cached(
        self, code: GpuDispatch, part: int, product: Value, slot: Value, channel: Value
    ) -> Value:
        token = Token(code, self.batch, product // self.kv_heads, slot)
        head = product % self.kv_heads
        return cached(code, self.cache, token, part, head, channel.at_most(self.dim - 1))


def _multiply(name: str, left: Symbol, right: Symbol, summed: Sequence[Size]) -> Symbol:
    """`summed` factors the last axis. IREE needs a fixed size innermost for matrix instructions."""
    code, element = GpuDispatch(left.trace, name), ELEMENT_TYPES[left.dtype]
    inner = [code.size(size, tokens=False) for size in summed]
    a, b = (code.load(x, [*map(code.size, x.shape[:-1]), *inner], element) for x in (left, right))
    result = left.trace.new((*left.shape[:-1], right.shape[1]), torch.float32)
    code.store(code.multiply(a, b, len(summed)), result)
    return result
