"""Rotary positions and the write to the cache in one launch, and flash attention."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.triton.chips import Tiles
from sharktank_like.ops.kernels.triton.launch import chip_of, count_tiles, launch, lengths, strided
from sharktank_like.ops.kernels.triton.programs import attention
from sharktank_like.ops.kernels.triton.tiles import attention_tiles, key_splits, power_of_two
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.tensors import InferenceTensor

_ELEMENTS_PER_ROTARY = 2048
_MERGED_BY_FOUR_WARPS = 2**14  # more elements would spill
_LEAST_DEPTH = 16  # of a matrix instruction


@dataclass
class _OpenRotary:
    """An open launch: the queries, which the keys may join, and then the write to the cache."""

    like: Symbol
    batch: Batch
    head_dim: int
    rotation: tuple[Sequence[float], float] | None
    arguments: dict[str, Any] = field(default_factory=lambda: {"HEADS": 0})

    def close(self) -> None:
        x, arguments = self.like, self.arguments
        trace, rows = x.trace, x.count_rows()
        widest = max(self.head_dim, arguments.get("VALUE_DIM", 0))
        tokens = _ELEMENTS_PER_ROTARY // power_of_two(widest)
        tiles = Tiles(min(tokens, 32, power_of_two(x.fixed_rows or tokens)), 1, 1)
        arguments |= {"start_positions": self.batch.start_positions, "DIM": self.head_dim}
        arguments |= {"rows": rows, "length": x.shape[1]}
        if self.rotation is not None:
            frequencies, magnitude = self.rotation
            table = trace.table("frequencies", frequencies)
            arguments |= {"frequencies": table, "HALF": len(frequencies), "MAGNITUDE": magnitude}
        steps = {"rotary": self.rotation, "cache_write": "cache" in arguments}
        launch(
            trace,
            "_".join(name for name, is_done in steps.items() if is_done),
            attention.rotary_kernel,
            [count_tiles(rows, tiles.m), arguments["HEADS"] + arguments.get("KV_HEADS", 0)],
            tiles,
            arguments,
            outputs=["rotated_q"],
            updated="cache",
            optional="rotated_k",
        )


@ops.rotary.kernel("triton")
def rotary(
    trace: Trace,
    x: Symbol,
    batch: Batch,
    frequencies: Sequence[float],
    head_dim: int,
    magnitude: float,
) -> Symbol:
    y, heads = trace.new(x.shape, x.dtype), x.width // head_dim
    own, plan = (
        (batch, head_dim, (frequencies, magnitude), x.shape[:-1]),
        trace.joinable(_OpenRotary),
    )
    is_alike = plan and (plan.batch, plan.head_dim, plan.rotation, plan.like.shape[:-1]) == own
    if plan and is_alike and "k" not in plan.arguments and not _reads_queries(plan, x):
        plan.arguments |= strided("k", x) | {"rotated_k": y, "KV_HEADS": heads}
    else:
        arguments = strided("q", x) | {"rotated_q": y, "HEADS": heads}
        trace.begin(_OpenRotary(x, batch, head_dim, (frequencies, magnitude), arguments))
    return y


@ops.cache_write.kernel("triton")
def cache_write(trace: Trace, k: Symbol, v: Symbol, cache: LayerCache, batch: Batch) -> None:
    geometry, plan = cache.geometry, trace.joinable(_OpenRotary)
    has_keys = plan and plan.arguments.get("rotated_k") == k and plan.batch == batch
    if not plan or not has_keys or v.buffer is k.buffer or _reads_queries(plan, v):
        plan = trace.begin(_OpenRotary(k, batch, geometry.head_dim, None))
        plan.arguments |= strided("k", k)
    plan.arguments |= strided("v", v) | _paging(cache, batch)
    if cache.quantizers:
        codes = dtype_name(cache.quantizers[0].dtype)
        plan.arguments |= {"CODES": codes, "AS_FNUZ": cache.is_halved}
    trace.flush()


def _reads_queries(plan: _OpenRotary, x: Symbol) -> bool:
    """A launch cannot read what it writes."""
    return x.buffer is plan.arguments["rotated_q"].buffer


@ops.paged_attention.kernel("triton")
def flash_attention(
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
    chip, (count, length, _), stored = chip_of(trace), q.shape, cache.pages.dtype
    dim, kv_heads = cache.geometry.head_dim, cache.geometry.kv_head_count
    group = q.width // dim // kv_heads
    operands = q.dtype if cache.quantizers or stored == q.dtype else torch.float32
    rows = group * (length if isinstance(length, int) else TOKENS_PER_CALL)
    value_dim = cache.geometry.value_dim
    tiles = attention_tiles(chip, rows, value_dim, operands.itemsize)
    row_tiles = count_tiles(trace.product(group, length), tiles.m)
    splits = 1
    if length == 1 and isinstance(count, int) and isinstance(row_tiles, int):
        splits = key_splits(chip, count * kv_heads * row_tiles)

    heads = kv_heads * group
    y = trace.new((count, length, heads * value_dim), q.dtype)
    results = {"y": y}
    if splits > 1:
        parts = trace.new((count, heads, splits, value_dim), torch.float32)
        results = {"y": parts, "log_totals": trace.new((count, heads, splits), torch.float32)}
    arguments = {
        "slopes": slopes and trace.table("slopes", slopes),
        "sinks": sinks and trace.f32_parameter(sinks),
        "GROUP": group,
        "BLOCK_K": max(_LEAST_DEPTH, power_of_two(dim)),
        "CAP": soft_cap,
        "DIM": dim,
        "CODES": dtype_name(stored),
        "CODE_FACTOR": 2 if cache.is_halved else 1,
        "IN_F32": operands == torch.float32,
        "SCALE": scale,
        "WINDOW": window,
        "CHUNK": chunk,
        "STRENGTH": temperature and temperature.strength,
        "PERIOD": temperature and temperature.period,
        "OFFSET": temperature and temperature.offset,
        "SPLITS": splits,
    }
    arguments |= strided("latent_q", latent_q)
    arguments |= strided("q", q) | lengths(batch, q) | _paging(cache, batch) | results
    grid = [trace.product(row_tiles, splits), kv_heads, count]
    launch(
        trace, "attention", attention.attention_kernel, grid, tiles, arguments, outputs=[*results]
    )
    if splits > 1:
        merging: dict[str, Any] = {"parts": parts, "log_totals": results["log_totals"], "y": y}
        merging |= {"SPLITS": splits, "DIM": value_dim}
        warps = 8 if splits * value_dim > _MERGED_BY_FOUR_WARPS else 4
        grid, tiles = [trace.product(count, heads)], Tiles(1, 1, 1, warps)
        launch(trace, "merge_splits", attention.merge_kernel, grid, tiles, merging)
    return y


def _paging(cache: LayerCache, batch: Batch) -> dict[str, Any]:
    arguments = {
        "cache": cache.pages,
        "seq_lens": batch.seq_lens,
        "page_ids": batch.page_ids,
        "columns": batch.page_ids.shape[1],
        "pages": cache.pages.shape[0],
        "layer": cache.layer,
        "KV_HEADS": cache.geometry.kv_head_count,
        "VALUE_DIM": cache.geometry.value_dim,
        "STRIDE": cache.geometry.stride,
        "PAGE": cache.geometry.page_elements,
    }
    for name, quantizer in zip("kv", cache.quantizers, strict=False):
        arguments[f"{name}_scales"] = cache.pages.trace.scale_parameter(quantizer)
        arguments[f"{name.upper()}_SCALES"] = quantizer.scale_count
    return arguments
