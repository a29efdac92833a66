"""Attention without a cache, with a running softmax over a span of keys at a time.

Unlike in paged attention, a vector has a lane for each query. So the softmax never combines lanes,
keys and values are read one number at a time, and no size has to be a multiple of anything.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_workgroup
from sharktank_like.ops.kernels.cpu.memory import CACHE_LINE, Memory
from sharktank_like.ops.kernels.cpu.processors import register_tile
from sharktank_like.ops.kernels.cpu.transposing import column_groups, load_columns, store_columns
from sharktank_like.ops.kernels.shared.formulas import LOWEST, exp_of_negative

_SCORES_PER_SPAN = 3072  # 12 KiB, which stay in the L1 cache
_MOST_ON_STACK = 2048  # of a tile's queries, and again of its sums
_KEYS_PER_COPY = 32


@ops.attend.kernel("cpu")
def attend(
    trace: Trace,
    q: Symbol,
    k: Symbol,
    v: Symbol,
    head_dim: int,
    scale: float,
    mask: Symbol | None,
    causal: bool,
) -> Symbol:
    """A workgroup takes one head of a tile of queries."""
    (sequences, length, _), lanes = q.shape, register_tile(trace.target)[0]
    heads, group = q.width // head_dim, q.width // k.width
    keys, values = _by_head(k, v, head_dim)
    result = trace.new(q.shape, q.dtype)
    workgroups = trace.product(sequences, heads, _count_tiles(length, lanes))
    with per_workgroup(trace, "attend", workgroups) as code:
        length, key_count = code.size(length), code.size(k.shape[1])
        tiles = _count_tiles(length, lanes)
        unit, first = code.workgroup // tiles, code.workgroup % tiles * lanes
        sequence, head = unit // heads, unit % heads
        # Spare lanes repeat the last query, so they may also store its result.
        tokens = [(first + lane).at_most(length - 1) for lane in range(lanes)]

        def rows_of(x: Memory) -> list[Memory]:
            return [x.row(sequence * length + token) + head * head_dim for token in tokens]

        tile, kv_start = _Tile(code, head_dim), unit // group * key_count * head_dim
        tile.begin(rows_of(code.read(q)), scale)
        for token in code.range(first, tokens[-1] + 1):  # these rows are too far apart to foresee
            row, next_tile = sequence * length + token, (length - 1 - token).at_most(lanes)
            for channel in range(0, head_dim, CACHE_LINE // q.dtype.itemsize):
                code.read(q).row(row + next_tile).prefetch(head * head_dim + channel)
                code.write(result).row(row).prefetch(head * head_dim + channel)
        end = (tokens[-1] + 1).at_most(key_count) if causal else code.index(key_count)
        for start in code.range(0, end, tile.span):
            count = (end - start).at_most(tile.span)
            tile.score(code.read(keys) + (kv_start + start * head_dim), count)
            if mask is not None:
                rows = _mask_rows(code, mask, sequence, head, tokens)
                tile.add_mask([row + start for row in rows], count)
            if causal:
                tile.hide_later_keys(first - start, count)
            shrink = tile.weigh(count)
            tile.add_values(code.read(values) + kv_start, key_count, start, count, shrink)
        tile.finish(rows_of(code.write(result)))
    return result


class _Tile:
    """Its queries and sums have a vector for each channel, and its scores one for each key."""

    def __init__(self, code: CpuDispatch, dim: int) -> None:
        self.code, self.dim, self.lanes = code, dim, code.lanes
        self.span = _SCORES_PER_SPAN // self.lanes // code.most_rows * code.most_rows
        self.queries, self.sums = self._scratch(), self._scratch()
        self.scores = code.stack(self.span + 1, self.lanes)
        self.largest = code.variable(code.constant(LOWEST, "f32", self.lanes))
        self.total = code.variable(self._zeros())

    def begin(self, rows: Sequence[Memory], scale: float) -> None:
        for channel, count in column_groups(self.code, self.dim):
            for offset, column in enumerate(load_columns(rows, channel, count)):
                self._store(self.queries, channel + offset, column * scale)
                self._store(self.sums, channel + offset, self._zeros())

    def score(self, keys: Memory, count: Value) -> None:
        code = self.code
        for first in code.range(0, count, code.most_rows):
            rows = [keys + (first + n).at_most(count - 1) * self.dim for n in range(code.most_rows)]
            scores = [code.variable(self._zeros()) for _ in rows]
            for channel in _unrolled(code, self.dim):
                queries = self._load(self.queries, channel)
                for row, score in zip(rows, scores, strict=True):
                    score.set(queries.fma(row.load(channel), score))
            for offset, score in enumerate(scores):
                self._store(self.scores, first + offset, score)

    def add_mask(self, rows: Sequence[Memory], count: Value) -> None:
        """There is a row for each query, or one for all."""

        def add(key: Value, term: Value) -> None:
            self._store(self.scores, key, self._load(self.scores, key) + term)

        if len(rows) == 1:
            for key in self.code.range(0, count):
                add(key, rows[0].load(key))
            return
        for key, width in column_groups(self.code, count):
            for offset, column in enumerate(load_columns(rows, key, width)):
                add(key + offset, column)

    def hide_later_keys(self, first: Value, count: Value) -> None:
        """`first` is where the first query stands, counted from the span's first key."""
        code = self.code
        own = code.vector(range(self.lanes), "i32") + first.to("i32")
        for key in code.range((first + 1).at_least(0), count):
            scores = self._load(self.scores, key)
            self._store(self.scores, key, (own < key.to("i32")).select(-math.inf, scores))

    def weigh(self, count: Value) -> Value:
        """Turns scores into weights. Returns what scales the earlier sums down to match them."""
        code, before = self.code, self.largest + 0
        for key in code.range(0, count):
            self.largest.set(self.largest.at_least(self._load(self.scores, key)))
        # Two keys at a time hide the latency of exp. An odd one's partner weighs nothing.
        self._store(self.scores, count, code.constant(-math.inf, "f32", self.lanes))
        largest = self.largest.joined(self.largest)
        total = code.variable(code.constant(0, "f32", largest.lanes))
        for key in code.range(0, count, 2):
            weights = exp_of_negative(self.scores.load(key * self.lanes, largest.lanes) - largest)
            self._store(self.scores, key, weights)
            total.set(total + weights)
        shrink, (even, odd) = exp_of_negative(before - self.largest), total.halves()
        self.total.set(self.total.fma(shrink, even + odd))
        return shrink

    def add_values(
        self, values: Memory, key_count: Size, start: Value, count: Value, shrink: Value
    ) -> None:
        code = self.code
        for channel, width in _strips(code, self.dim):
            strip = values + (channel * key_count + start * width)
            sums = [code.variable(self._zeros()) for _ in range(width)]
            for key in _unrolled(code, count):
                weights = self._load(self.scores, key)
                for offset, total in enumerate(sums):
                    total.set(weights.fma(strip.load(key * width + offset), total))
            for offset, total in enumerate(sums):
                earlier = self._load(self.sums, channel + offset)
                self._store(self.sums, channel + offset, earlier.fma(shrink, total))

    def finish(self, rows: Sequence[Memory]) -> None:
        factor = self.total.equals(0).select(0, 1 / self.total)
        for channel, count in column_groups(self.code, self.dim):
            means = [self._load(self.sums, channel + offset) * factor for offset in range(count)]
            store_columns(rows, channel, means)

    def _scratch(self) -> Memory:
        """A large head's lies in a tensor, which has a row for each workgroup."""
        code, size = self.code, self.dim * self.lanes
        if size <= _MOST_ON_STACK:
            return code.stack(self.dim, self.lanes)
        tensor = code.trace.new((code.phases[-1].workgroups, size), torch.float32)
        return code.write(tensor).row(code.workgroup)

    def _zeros(self) -> Value:
        return self.code.constant(0, "f32", self.lanes)

    def _load(self, vectors: Memory, number: Value) -> Value:
        return vectors.load(number * self.lanes, self.lanes)

    def _store(self, vectors: Memory, number: Value, vector: Value) -> None:
        vectors.store(number * self.lanes, vector)


def _by_head(k: Symbol, v: Symbol, dim: int) -> tuple[Symbol, Symbol]:
    """Copies in f32, in the order in which a tile reads them.

    After [sequence][head], keys are [key][channel], and values are [strip][key][channel].
    """
    trace, (sequences, count, _), heads = k.trace, k.shape, k.width // dim
    keys, values = trace.new(k.shape, torch.float32), trace.new(v.shape, torch.float32)
    workgroups = trace.product(sequences, _count_tiles(count, _KEYS_PER_COPY))
    with per_workgroup(trace, "attend_by_head", workgroups) as code:
        count = code.size(count)
        tiles = _count_tiles(count, _KEYS_PER_COPY)
        sequence, first = code.workgroup // tiles, code.workgroup % tiles * _KEYS_PER_COPY
        stop = (first + _KEYS_PER_COPY).at_most(count)
        for key in code.range(first, stop):
            row = sequence * count + key
            for head in code.range(0, heads):
                copy = code.write(keys) + ((sequence * heads + head) * count + key) * dim
                for channel, lanes in code.chunks(dim, code.lanes):
                    code.read(v).row(row).prefetch(head * dim + channel)
                    copy.store(channel, code.read(k).row(row).load(head * dim + channel, lanes))
        for head in code.range(0, heads):
            for channel, width in _strips(code, dim):
                strip = code.write(values) + ((sequence * heads + head) * dim + channel) * count
                for key in code.range(first, stop):
                    source = code.read(v).row(sequence * count + key) + head * dim
                    strip.store(key * width, source.load(channel, width))
    return keys, values


def _unrolled(code: CpuDispatch, count: Size) -> Iterator[Value]:
    """A loop with fewer instructions of its own, which matters when threads share a core."""
    for start, steps in column_groups(code, count):
        for step in range(steps):
            yield start + step


def _strips(code: CpuDispatch, dim: int) -> Iterator[tuple[Value, int]]:
    """Covers a head with (channel, width)."""
    # Widths differ by one at most: a narrow last strip would have too few sums to hide latency.
    count = -(-dim // code.most_rows)
    width, wider = divmod(dim, count)
    middle = wider * (width + 1)
    for start, stop, step in ((0, middle, width + 1), (middle, dim, width)):
        if start < stop:
            for channel in code.range(start, stop, step):
                yield channel, step


def _mask_rows(
    code: CpuDispatch, mask: Symbol, sequence: Value, head: Value, tokens: Sequence[Value]
) -> list[Memory]:
    sequences, heads, length = (code.size(size) for size in mask.shape[:3])
    first = ((0 if sequences == 1 else sequence) * heads + (0 if heads == 1 else head)) * length
    rows = [first] if length == 1 else [first + token for token in tokens]
    return [code.read(mask).row(row) for row in rows]


def _count_tiles(size: Size, tile: int) -> Size:
    count = (size + (tile - 1)) // tile
    if isinstance(size, Value) and isinstance(count, Value):
        count.largest = -(-size.largest // tile)
    return count
