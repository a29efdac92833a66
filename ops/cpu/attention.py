"""Cache writes, and attention that reads the pages where they lie."""

from collections import abc

from sharktank_like import ops
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.cpu.dispatch import Dispatch, per_row, per_workgroup, register_tile
from sharktank_like.ops.cpu.memory import Memory
from sharktank_like.ops.cpu.paging import Sequence, head_in_page, locate
from sharktank_like.ops.elements import SHRINKAGE, nearest_code
from sharktank_like.ops.formulas import LOWEST
from sharktank_like.ops.mlir import Operand, Value
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.tracing import Symbol, Trace

_KEYS, _VALUES = 0, 1


@ops.cache_write.kernel("cpu")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    shape = cache.geometry
    with per_row(trace, "cache_write", k) as (code, row):
        sequence, position = locate(code, batch, k, row)
        with code.when(position < sequence.length):
            page, slot = sequence.page(cache, position), position % shape.stride
            for head in code.range(0, shape.kv_head_count):
                keys, values = head_in_page(code, code.update(cache.pages), cache, page, head)
                key, value = (code.read(new).row(row) + head * shape.head_dim for new in (k, v))
                for channel in code.range(0, shape.head_dim):
                    stored = _as_stored(code, key.load(channel), cache, _KEYS, head)
                    keys.store(channel * shape.stride + slot, stored)
                for first, lanes in code.chunks(shape.head_dim, code.lanes):
                    stored = _as_stored(code, value.load(first, lanes), cache, _VALUES, head)
                    values.store(slot * shape.head_dim + first, stored)


def _cache_scale(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Value:
    quantizer = cache.quantizers[part]
    return code.read(code.trace.scale_parameter(quantizer)).load(head % quantizer.scale_count)


def _as_stored(code: Dispatch, x: Value, cache: LayerCache, part: int, head: Value) -> Value:
    if not cache.quantizers:
        return x
    return nearest_code(x / _cache_scale(code, cache, part, head), cache.pages.dtype)


def _factor_on_reading(code: Dispatch, cache: LayerCache, part: int, head: Value) -> Operand:
    if not cache.quantizers:
        return 1
    return _cache_scale(code, cache, part, head) * SHRINKAGE.get(cache.pages.dtype, 1)


@ops.paged_attention.kernel("cpu")
def paged_attention(
    trace: Trace,
    q: Symbol,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    window: int | None,
    chunk: int | None,
    slopes: abc.Sequence[float] | None,
    temperature: Temperature | None,
) -> Symbol:
    """A workgroup takes a few queries that share a KV head: some tokens, or one token's heads."""
    shape, (sequences, length, _) = cache.geometry, q.shape
    head_count = q.width // shape.head_dim
    _, most = register_tile(trace.target)
    tokens = _largest_divisor(length if isinstance(length, int) else shape.stride, most)
    heads = _largest_divisor(head_count // shape.kv_head_count, most // tokens)
    result = trace.new(q.shape, q.dtype)
    workgroups = sequences * length // tokens * (head_count // heads)
    with per_workgroup(trace, "attention", workgroups) as code:
        first_row = code.workgroup // (head_count // heads) * tokens
        first_head = code.workgroup % (head_count // heads) * heads
        sequence, first_position = locate(code, batch, q, first_row)
        kv_head = first_head // (head_count // shape.kv_head_count)
        key_factor, value_factor = (
            _factor_on_reading(code, cache, part, kv_head) for part in (_KEYS, _VALUES)
        )
        softmax = _RunningSoftmax(code, tokens * heads, cache, window, chunk)

        def position_of(query: Value) -> Value:
            return first_position + query // heads

        def slope_of(query: Value) -> Value | None:
            if slopes is None:
                return None
            return code.read(trace.table("slopes", slopes)).load(first_head + query % heads)

        def query_in(tensor: Memory, query: Value) -> Memory:
            row = tensor.row(first_row + query // heads)
            return row + (first_head + query % heads) * shape.head_dim

        for query in code.range(0, softmax.count):
            factor = key_factor * scale * _sharpening(position_of(query), temperature)
            softmax.begin(query, query_in(code.read(q), query), factor, slope_of(query))
        visible = (first_position + tokens).at_most(sequence.length)
        visible = (first_position < sequence.length).select(visible, 0)
        softmax.attend(sequence, kv_head, visible, position_of)
        for query in code.range(0, softmax.count):
            live = position_of(query) < sequence.length
            softmax.finish(query, query_in(code.write(result), query), live, value_factor)
    return result


def _sharpening(position: Value, temperature: Temperature | None) -> Operand:
    if temperature is None:
        return 1
    periods = (position + 1) // temperature.period
    return (periods + 1).to("i32").to("f32").math("log") * temperature.strength + 1


class _RunningSoftmax:
    """Attention for a few queries, over a run of keys at a time, with no score matrix.

    Each query keeps its largest score so far, and sums relative to that. When a larger score
    turns up, the sums are scaled down to match.
    """

    def __init__(
        self, code: Dispatch, count: int, cache: LayerCache, window: int | None, chunk: int | None
    ) -> None:
        self.code, self.count, self.cache = code, count, cache
        self.window, self.chunk = window, chunk
        self.slopes: Memory | None = None
        self.dim = cache.geometry.head_dim
        self.run = _largest_divisor(cache.geometry.stride, code.lanes)
        self.queries, self.weighted = code.stack(count, self.dim), code.stack(count, self.dim)
        self.weights, self.totals = code.stack(count, self.run), code.stack(count, self.run)
        self.largest, self.shrink = code.stack(count, 1), code.stack(count, 1)

    def begin(self, query: Value, source: Memory, scale: Operand, slope: Value | None) -> None:
        code = self.code
        if slope is not None:
            self.slopes = code.stack(self.count, 1)
            self.slopes.store(query, slope)
        for channel, lanes in code.chunks(self.dim, code.lanes):
            self.queries.row(query).store(channel, source.load(channel, lanes) * scale)
            self.weighted.row(query).store(channel, code.constant(0, "f32", lanes))
        self.totals.row(query).store(0, code.constant(0, "f32", self.run))
        self.largest.store(query, code.constant(LOWEST, "f32"))

    def attend(
        self,
        sequence: Sequence,
        kv_head: Value,
        visible: Value,
        position_of: abc.Callable[[Value], Value],
    ) -> None:
        code, cache = self.code, self.cache
        earliest = self._first_seen(position_of(code.index(0)))
        for first_key in code.range(earliest - earliest % self.run, visible, self.run):
            page, slot = sequence.page(cache, first_key), first_key % cache.geometry.stride
            keys, values = head_in_page(code, code.read(cache.pages), cache, page, kv_head)
            self._score(keys + slot)
            for query in code.range(0, self.count):
                self._weigh(query, position_of(query).at_most(visible - 1), first_key)
            start, stop = (
                (earliest - first_key).at_least(0),
                (visible - first_key).at_most(self.run),
            )
            self._add_values(values + slot * self.dim, start, stop)

    def finish(self, query: Value, output: Memory, live: Value, scale: Operand) -> None:
        total = self.totals.row(query).load(0, self.run).reduce("add")
        for channel, lanes in self.code.chunks(self.dim, self.code.lanes):
            mean = self.weighted.row(query).load(channel, lanes) / total
            output.store(channel, live.select(mean * scale, 0))

    def _first_seen(self, position: Value) -> Value:
        first = self.code.index(0) if self.chunk is None else position - position % self.chunk
        return first if self.window is None else first.at_least(position - (self.window - 1))

    def _score(self, keys: Memory) -> None:
        code = self.code
        with code.scope():
            scores = [code.variable(code.constant(0, "f32", self.run)) for _ in range(self.count)]
            for channel in code.range(0, self.dim):
                column = keys.load(channel * self.cache.geometry.stride, self.run)
                for query, score in enumerate(scores):
                    score.set(column.fma(self.queries.row(query).load(channel), score))
            for query, score in enumerate(scores):
                self.weights.row(query).store(0, score)

    def _weigh(self, query: Value, position: Value, first_key: Value) -> None:
        """Turns scores into weights. Slots that are not seen may hold anything, NaN included."""
        keys, own = self.code.vector(range(self.run), "i32"), (position - first_key).to("i32")
        seen, scores = keys <= own, self.weights.row(query).load(0, self.run)
        if self.window or self.chunk:
            seen &= keys >= (self._first_seen(position) - first_key).to("i32")
        if self.slopes is not None:
            scores = (keys - own).to("f32").fma(self.slopes.load(query), scores)
        scores = seen.select(scores, LOWEST)
        before = self.largest.load(query)
        largest = before.at_least(scores.reduce("maxnumf"))
        weights = seen.select((scores - largest).math("exp"), 0)
        shrink = (before - largest).math("exp")
        self.weights.row(query).store(0, weights)
        self.totals.row(query).store(
            0, self.totals.row(query).load(0, self.run).fma(shrink, weights)
        )
        self.largest.store(query, largest)
        self.shrink.store(query, shrink)

    def _add_values(self, values: Memory, start: Value, stop: Value) -> None:
        code = self.code
        for channel, lanes in code.chunks(self.dim, code.lanes):
            with code.scope():
                rows = [self.weighted.row(query) + channel for query in range(self.count)]
                sums = [
                    code.variable(row.load(0, lanes) * self.shrink.load(query))
                    for query, row in enumerate(rows)
                ]
                for key in code.range(start, stop):
                    value = values.load(key * self.dim + channel, lanes)
                    for query, total in enumerate(sums):
                        total.set(value.fma(self.weights.row(query).load(key), total))
                for row, total in zip(rows, sums, strict=True):
                    row.store(0, total)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
