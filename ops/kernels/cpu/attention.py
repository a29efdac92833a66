"""Attention that reads the pages where they lie, and how it is shared out between workgroups."""

from collections.abc import Sequence

import torch

from sharktank_like import ops
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.emit.mlir import Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.dispatch import per_row, per_workgroup
from sharktank_like.ops.kernels.cpu.paging import locate
from sharktank_like.ops.kernels.cpu.processors import register_tile
from sharktank_like.ops.kernels.cpu.softmax import Mask, RunningSoftmax, largest_divisor
from sharktank_like.ops.kernels.shared.attention import cache_scale, temperature_factor
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE
from sharktank_like.ops.kernels.shared.formulas import LOWEST, exp_of_negative
from sharktank_like.ops.paging import KEYS, VALUES, Batch, LayerCache
from sharktank_like.types.tensors import InferenceTensor

_MOST_CHANNELS_PER_TILE = 6144  # for the stack
_DECODE_WORKGROUPS = 16
"""For each sequence, at least. Where heads are fewer, each is split between ranges of keys."""


@ops.paged_attention.kernel("cpu")
def paged_attention(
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
    """A workgroup takes a tile of the queries that share a KV head, in the order [token][head]."""
    shape, (sequences, length, _) = cache.geometry, q.shape
    dim, kv_heads = shape.head_dim, shape.kv_head_count
    group, shrinkage = q.width // dim // kv_heads, SHRINKAGE.get(cache.pages.dtype, 1)
    known_tokens = length if isinstance(length, int) else shape.stride
    value_dim, part = shape.value_dim, shape.value_dim + 2
    channels = dim + value_dim * (2 if latent_q else 1)
    most = min(register_tile(trace.target)[1], _MOST_CHANNELS_PER_TILE // channels)
    count = largest_divisor(known_tokens * group, most)
    splits = -(-_DECODE_WORKGROUPS * count // (group * kv_heads)) if length == 1 else 1
    parts = trace.new((*q.shape[:-1], kv_heads * group * splits * part), torch.float32)
    workgroups = sequences * length * group // count * kv_heads * splits
    with per_workgroup(trace, "attention", workgroups) as code:
        tiles = code.size(length) * group // count
        split, tile = code.workgroup % splits, code.workgroup // splits % tiles
        unit = code.workgroup // splits // tiles
        number, kv_head = unit // kv_heads, unit % kv_heads
        first_row = number * code.size(length)
        sequence, first_position = locate(code, batch, q, first_row)

        def token_of(query: Value) -> Value:
            return (tile * count + query) // group

        def head_of(query: Value) -> Value:
            return kv_head * group + (tile * count + query) % group

        mask = Mask(sequence, lambda query: first_position + token_of(query), window, chunk)
        softmax = RunningSoftmax(code, count, cache, kv_head, mask, soft_cap)
        key_factor = cache_scale(code, cache, KEYS, kv_head) * (shrinkage * scale)
        for query in code.range(0, count):
            source = code.read(q).row(first_row + token_of(query)) + head_of(query) * dim
            warmth = temperature_factor(mask.position_of(query), temperature)
            if latent_q is not None:
                own = code.read(latent_q).row(first_row + token_of(query))
                factor = cache_scale(code, cache, VALUES, kv_head) * (shrinkage * scale) * warmth
                softmax.begin_latent(query, own + head_of(query) * value_dim, factor)
            factor = key_factor * warmth
            table = slopes and code.read(trace.table("slopes", slopes))
            softmax.begin(query, source, factor, table.load(head_of(query)) if table else None)
        softmax.attend(split, splits)
        for query in code.range(0, count):
            output = code.write(parts).row(first_row + token_of(query))
            softmax.finish(query, output + (head_of(query) * splits + split) * part)
    return _joined(parts, splits, q, cache, batch, sinks)


def _joined(
    parts: Symbol,
    splits: int,
    q: Symbol,
    cache: LayerCache,
    batch: Batch,
    sinks: InferenceTensor | None,
) -> Symbol:
    """Each head's weighted mean, from what `RunningSoftmax.finish` stored for its splits."""
    dim, head_count = cache.geometry.value_dim, q.width // cache.geometry.head_dim
    result = q.trace.new((*q.shape[:-1], head_count * dim), q.dtype)
    shrinkage = SHRINKAGE.get(cache.pages.dtype, 1)
    with per_row(q.trace, "attention_mean", q) as (code, row):
        sequence, position = locate(code, batch, q, row)
        for head in code.range(0, head_count):
            first = code.read(parts).row(row) + head * (splits * (dim + 2))
            own = [first + split * (dim + 2) for split in range(splits)]
            sink = None if sinks is None else code.item(q.trace.f32_parameter(sinks), head)
            largest = code.constant(LOWEST, "f32") if sink is None else sink
            for part in own:
                largest = largest.at_least(part.load(dim))
            shares = [exp_of_negative(part.load(dim) - largest) for part in own]
            total = sum(part.load(dim + 1) * share for part, share in zip(own, shares, strict=True))
            total = total if sink is None else total + exp_of_negative(sink - largest)
            kv_head = head // (head_count // cache.geometry.kv_head_count)
            factor = cache_scale(code, cache, VALUES, kv_head) * shrinkage / total
            for channel, lanes in code.chunks(dim, code.lanes):
                mean = code.constant(0, "f32", lanes)
                for part, share in zip(own, shares, strict=True):
                    mean = part.load(channel, lanes).fma(share * factor, mean)
                live = position < sequence.length
                code.write(result).row(row).store(head * dim + channel, live.select(mean, 0))
    return result
