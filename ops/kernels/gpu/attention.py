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
from sharktank_like.ops.kernels.shared.formulas import soft_cap as capped
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache
from sharktank_like.types.tensors import InferenceTensor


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
    soft_cap: float | None,
    sinks: InferenceTensor | None,
    latent_q: Symbol | None,
) -> Symbol:
    plan = _Plan(q, cache, batch, window, chunk)
    products = {
        part: plan.products(queries, part)
        for part, queries in ((KEYS, q), (VALUES, latent_q))
        if queries
    }

    def score(code: GpuDispatch, row: Value, key: Value) -> Value:
        query = plan.query(code, row)
        position, kv_head = query.token.position, query.head // plan.group
        first, *rest = (
            code.at(product, row, key) * (cache_scale(code, cache, part, kv_head) * scale)
            for part, product in products.items()
        )
        value = capped(sum(rest, first) * temperature_factor(position, temperature), soft_cap)
        if slopes is not None:
            slope = code.item(trace.table("slopes", slopes), query.head)
            value = value - slope * (position - key).to("i32").to("f32")
        mask = (key >= first_key(position, window, chunk)) & (key <= position)
        return mask.select(value, LOWEST)

    def weight(code: GpuDispatch, row: Value, key: Value) -> Value:
        return (code.at(scores, row, key) - code.item(largest, row)).math("exp")

    def with_sink(code: GpuDispatch, row: Value, column: Value) -> Value:
        assert sinks is not None
        sink = code.item(trace.f32_parameter(sinks), plan.query(code, row).head)
        return code.item(totals, row) + (sink - code.item(largest, row)).math("exp")

    *rows, slots = products[KEYS].shape
    scores = compute(trace, "attention_mask", products[KEYS].shape, torch.float32, score)
    largest = reduce_rows(
        trace, "attention_max", rows, slots, "max", lambda c, *at: c.at(scores, *at)
    )
    weights = compute(trace, "attention_weights", scores.shape, plan.operand_type, weight)
    totals = reduce_rows(
        trace, "attention_total", rows, slots, "sum", lambda c, *at: c.at(weights, *at)
    )
    if sinks is not None:
        totals = compute(trace, "attention_sinks", totals.shape, torch.float32, with_sink)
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

    def __init__(
        self, q: Symbol, cache: LayerCache, batch: Batch, window: int | None, chunk: int | None
    ) -> None:
        self.window, self.chunk = window, chunk
        self.q, self.cache, self.batch, self.trace = q, cache, batch, q.trace
        shape = cache.geometry
        self.kv_heads, self.dims = shape.kv_head_count, (shape.head_dim, shape.value_dim)
        self.group = q.width // shape.head_dim // self.kv_heads
        self.count = self.trace.product(q.shape[0], self.kv_heads)
        rows = self.trace.product(self.group, q.shape[1])
        self.rows = round_up(rows, TILE_ROWS) if isinstance(rows, int) else rows
        self.slots = self.trace.product(batch.page_ids.shape[1], shape.stride)
        holds_both = cache.quantizers or cache.pages.dtype == q.dtype
        self.operand_type = q.dtype if holds_both else torch.float32

    def query(self, code: GpuDispatch, row: Value) -> _Query:
        length, rows = code.size(self.q.shape[1]), code.size(self.rows)
        sequence, kv_head = row // rows // self.kv_heads, row // rows % self.kv_heads
        head = kv_head * self.group + (row % rows // length).at_most(self.group - 1)
        number = row % rows % length
        token = Token.new(code, self.batch, sequence, number)
        return _Query(token, head, sequence * length + number)

    def products(self, queries: Symbol, part: int) -> Symbol:
        """Of each query with the cache's keys, or with its values."""
        dim, depth = self.dims[part], round_up(self.dims[part], DEPTH_MULTIPLE)

        def left(code: GpuDispatch, row: Value, channel: Value) -> Value:
            query = self.query(code, row)
            column = query.head * dim + channel.at_most(dim - 1)
            return (channel < dim).select(code.at(queries, query.row, column), 0)

        def right(code: GpuDispatch, row: Value, channel: Value) -> Value:
            slots = code.size(self.slots)
            return self._cached(code, part, row // slots, row % slots, channel)

        rows = self._operand("attention_queries", self.rows, depth, left)
        keys = self._operand("attention_keys", self.slots, depth, right)
        return _multiply("attention_scores", rows, keys, [depth])

    def values(self) -> Symbol:
        depth = round_up(self.dims[VALUES], DEPTH_MULTIPLE)

        def element(code: GpuDispatch, row: Value, slot: Value) -> Value:
            return self._cached(code, VALUES, row // depth, slot, row % depth)

        return self._operand("attention_gather", depth, self.slots, element)

    def results(self, sums: Symbol, totals: Symbol) -> Symbol:
        dim = self.dims[VALUES]

        def element(code: GpuDispatch, row: Value, column: Value) -> Value:
            token, length = Token.of_row(code, self.batch, self.q, row), code.size(self.q.shape[1])
            kv_head, head = column // dim // self.group, column // dim % self.group
            first = (token.sequence * self.kv_heads + kv_head) * code.size(self.rows)
            own = first + head * length + row % length
            mean = code.at(sums, own, column % dim) / code.item(totals, own)
            return token.is_live.select(mean * cache_scale(code, self.cache, VALUES, kv_head), 0)

        shape = (*self.q.shape[:-1], self.kv_heads * self.group * dim)
        return compute(self.trace, "attention_result", shape, self.q.dtype, element)

    def _operand(self, name: str, rows: Size, columns: Size, element: Element) -> Symbol:
        return compute(self.trace, name, (self.count, rows, columns), self.operand_type, element)

    def _cached(
        self, code: GpuDispatch, part: int, product: Value, slot: Value, channel: Value
    ) -> Value:
        token = Token(code, self.batch, product // self.kv_heads, slot)
        head = product % self.kv_heads
        value = cached(code, self.cache, token, part, head, channel.at_most(self.dims[part] - 1))
        if self.window is None and self.chunk is None:
            return value
        start = code.item(self.batch.start_positions, token.sequence)
        # Earlier pages may have been given back, and hold NaN.
        return (slot >= first_key(start, self.window, self.chunk)).select(value, 0)


def _multiply(name: str, left: Symbol, right: Symbol, summed: Sequence[Size]) -> Symbol:
    """`summed` factors the last axis. IREE needs a fixed size innermost for matrix instructions."""
    code, element = GpuDispatch(left.trace, name), ELEMENT_TYPES[left.dtype]
    inner = [code.size(size, tokens=False) for size in summed]
    first = 1 if left.shape[0] == 1 else 0  # for Vulkan, IREE cannot compile a batch of one
    a, b = (
        code.load(x, [*map(code.size, x.shape[first:-1]), *inner], element) for x in (left, right)
    )
    result = left.trace.new((*left.shape[:-1], right.shape[1]), torch.float32)
    code.store(code.multiply(a, b, len(summed)), result)
    return result
