"""Attention for a tile of queries, over a span of keys at a time, with no score matrix.

Each query keeps its largest score so far, and sums relative to that. When a larger score turns up,
the sums are scaled down to match.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.cpu.paging import BatchRow, head_in_page
from sharktank_like.ops.kernels.shared.attention import first_key
from sharktank_like.ops.kernels.shared.formulas import LOWEST, exp_of_negative, soft_cap
from sharktank_like.ops.paging import LayerCache

_KEYS_PER_SPAN = 128


@dataclass(frozen=True)
class Mask:
    """Which keys each query of a tile sees."""

    sequence: BatchRow
    position_of: Callable[[Value], Value]
    window: int | None
    chunk: int | None

    def first_key(self, query: Value) -> Value:
        return first_key(self.position_of(query), self.window, self.chunk)


class RunningSoftmax:
    def __init__(
        self,
        code: CpuDispatch,
        count: int,
        cache: LayerCache,
        kv_head: Value,
        mask: Mask,
        cap: float | None,
    ) -> None:
        self.code, self.count, self.cache = code, count, cache
        self.sequence, self.kv_head, self.mask = mask.sequence, kv_head, mask
        self.dim, self.stride = cache.geometry.head_dim, cache.geometry.stride
        self.value_dim, self.cap = cache.geometry.value_dim, cap
        self.lanes = code.lanes * (2 if count <= code.most_rows // 2 else 1)
        self.block = largest_divisor(self.stride, self.lanes)
        """How many keys are scored at once. They lie in one page."""
        self.span = _KEYS_PER_SPAN // self.block * self.block
        self.queries, self.weighted = code.stack(count, self.dim), code.stack(count, self.value_dim)
        self.latent_queries: Memory | None = None
        self.weights = code.stack(count, self.span)
        self.largest, self.totals, self.shrink = (code.stack(count, 1) for _ in range(3))
        self.slopes: Memory | None = None

    def begin(self, query: Value, source: Memory, scale: Operand, slope: Value | None) -> None:
        code = self.code
        if slope is not None:
            self.slopes = code.stack(self.count, 1)
            self.slopes.store(query, slope)
        for channel, lanes in code.chunks(self.dim, code.lanes):
            self.queries.row(query).store(channel, source.load(channel, lanes) * scale)
        for channel, lanes in code.chunks(self.value_dim, code.lanes):
            self.weighted.row(query).store(channel, code.constant(0, "f32", lanes))
        self.totals.store(query, code.constant(0, "f32"))
        self.largest.store(query, code.constant(LOWEST, "f32"))

    def begin_latent(self, query: Value, source: Memory, scale: Operand) -> None:
        self.latent_queries = self.code.stack(self.count, self.value_dim)
        for channel, lanes in self.code.chunks(self.value_dim, self.code.lanes):
            self.latent_queries.row(query).store(channel, source.load(channel, lanes) * scale)

    def attend(self, split: Value, splits: int) -> None:
        """Takes one of `splits` equal shares of the keys that any query of the tile sees."""
        code, mask, length = self.code, self.mask, self.sequence.length
        earliest = mask.first_key(code.index(0))
        end = (mask.position_of(code.index(self.count - 1)) + 1).at_most(length)
        end = (mask.position_of(code.index(0)) < length).select(end, earliest)
        aligned = earliest - earliest % self.block
        share = (end - aligned + (splits * self.block - 1)) // (splits * self.block) * self.block
        first = aligned + split * share
        end = (first + share).at_most(end)
        for start in code.range(first, end, self.span):
            stop = (start + self.span).at_most(end)
            self._score(start, stop, end)
            if self.latent_queries is not None:
                self._score_latents(self.latent_queries, start, stop)
            for query in code.range(0, self.count):
                self._weigh(query, start, stop)
            self._add_values(start, stop, earliest)

    def finish(self, query: Value, output: Memory) -> None:
        """Stores the weighted sum of values, then the largest score, then the sum of weights."""
        for channel, lanes in self.code.chunks(self.value_dim, self.code.lanes):
            output.store(channel, self.weighted.row(query).load(channel, lanes))
        output.store(self.value_dim, self.largest.load(query))
        output.store(self.value_dim + 1, self.totals.load(query))

    def _blocks(self, start: Value, stop: Value) -> Iterator[Value]:
        return self.code.range(start, stop, self.block)

    def _at(self, key: Value) -> tuple[Memory, Memory]:
        """The keys and values from a position on."""
        code, slot, page = self.code, key % self.stride, self.sequence.page(self.cache, key)
        pages = code.read(self.cache.pages)
        keys, values = head_in_page(code, pages, self.cache, page, self.kv_head)
        return keys + slot, values + slot * self.value_dim

    def _score(self, start: Value, stop: Value, end: Value) -> None:
        code, line = self.code, CACHE_LINE // self.cache.pages.dtype.itemsize
        for first in self._blocks(start, stop):
            keys, values = self._at(first)
            ahead = (first + self.stride).at_most(end - 1)
            next_keys, _ = self._at(ahead // self.block * self.block)
            scores = [code.variable(code.constant(0, "f32", self.block)) for _ in range(self.count)]
            for channel in code.range(0, self.dim):
                for offset in range(0, self.block, line):  # no prefetcher can guess the next page
                    next_keys.prefetch(channel * self.stride + offset)
                    values.prefetch(channel * self.block + offset)
                column = keys.load(channel * self.stride, self.block)
                for query, score in enumerate(scores):
                    score.set(column.fma(self.queries.row(query).load(channel), score))
            for query, score in enumerate(scores):
                self.weights.row(query).store(first - start, score)

    def _score_latents(self, queries: Memory, start: Value, stop: Value) -> None:
        """These lie key by key, so the lanes are added up last."""
        code, lanes = self.code, largest_divisor(self.value_dim, self.lanes)
        for key in code.range(start, stop):
            latent = self._at(key)[1]
            sums = [code.variable(code.constant(0, "f32", lanes)) for _ in range(self.count)]
            for channel in code.range(0, self.value_dim, lanes):
                value = latent.load(channel, lanes)
                for query, total in enumerate(sums):
                    total.set(value.fma(queries.row(query).load(channel, lanes), total))
            for query, total in enumerate(sums):
                score = self.weights.row(query) + (key - start)
                score.store(0, score.load(0) + total.reduce("add"))

    def _weigh(self, query: Value, start: Value, stop: Value) -> None:
        """Turns scores into weights. Slots that are masked may hold anything, NaN included."""
        code, row = self.code, self.weights.row(query)
        own, earliest = self.mask.position_of(query).at_most(stop - 1), self.mask.first_key(query)
        peaks = code.variable(self.largest.load(query).broadcast(self.block))
        for first in self._blocks(start, stop):
            keys = code.vector(range(self.block), "i32") + first.to("i32")
            unmasked, scores = keys <= own.to("i32"), row.load(first - start, self.block)
            scores = soft_cap(scores, self.cap)
            if self.mask.window or self.mask.chunk:
                unmasked &= keys >= earliest.to("i32")
            if self.slopes is not None:
                distance = keys - self.mask.position_of(query).to("i32")
                scores = distance.to("f32").fma(self.slopes.load(query), scores)
            scores = unmasked.select(scores, -math.inf)
            row.store(first - start, scores)
            peaks.set(peaks.at_least(scores))
        largest, total = peaks.reduce("maxnumf"), code.variable(code.constant(0, "f32", self.block))
        for first in self._blocks(start, stop):
            weights = exp_of_negative(row.load(first - start, self.block) - largest)
            row.store(first - start, weights)
            total.set(total + weights)
        shrink = exp_of_negative(self.largest.load(query) - largest)
        self.totals.store(query, self.totals.load(query).fma(shrink, total.reduce("add")))
        self.largest.store(query, largest)
        self.shrink.store(query, shrink)

    def _add_values(self, start: Value, stop: Value, earliest: Value) -> None:
        code = self.code
        for channel, lanes in code.chunks(self.value_dim, self.lanes):
            with code.scope():
                rows = [self.weighted.row(query) + channel for query in range(self.count)]
                sums = [
                    code.variable(row.load(0, lanes) * self.shrink.load(query))
                    for query, row in enumerate(rows)
                ]
                for first in self._blocks(start, stop):
                    values, weights = self._at(first)[1] + channel, self.weights + (first - start)
                    written = (earliest - first).at_least(0), (stop - first).at_most(self.block)
                    for key in code.range(*written):
                        value = values.load(key * self.value_dim, lanes)
                        for query, total in enumerate(sums):
                            total.set(value.fma(weights.row(query).load(key), total))
                for row, total in zip(rows, sums, strict=True):
                    row.store(0, total)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
