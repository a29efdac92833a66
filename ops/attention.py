"""Attention over a paged cache. Heads lie side by side: activations are [N, L, heads * dim]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from sharktank_like.ops.checks import FLOATS, INDICES, Check, Sizes
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.registry import op
from sharktank_like.support.errors import InputError
from sharktank_like.types.quantizers import CODE_TYPES, encode

_HALVED = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by `1 + strength * log(1 + (position + 1) // period)`."""

    strength: float
    period: int

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"a temperature's period must be at least 1, not {self.period}")


@op(lambda check, tokens, batch: check.batch(batch, check.tensor("tokens", tokens, INDICES), 2))
def positions(tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Where each of the [N, L] tokens stands in its sequence, as int64."""
    return batch.positions(tokens.shape[1])


def _check_heads(check: Check, name: str, x: Any, batch: Any, multiple: int) -> Sizes:
    sizes = check.axes(name, check.tensor(name, x), 3, 3)
    check.require(sizes[2] % multiple == 0, f"{name} is {sizes}, not a multiple of {multiple} wide")
    check.batch(batch, sizes, 3)
    return sizes


def _check_rotary(
    check: Check, x: Any, batch: Any, frequencies: Any, head_dim: Any, **_: Any
) -> None:
    check.count("head_dim", head_dim, 1)
    _check_heads(check, "x", x, batch, head_dim)
    half = len(frequencies)
    check.require(2 * half <= head_dim, f"{half} frequencies do not fit a head of {head_dim}")
    check.for_export(half > 0, "there are no frequencies")


@op(_check_rotary)
def rotary(
    x: torch.Tensor,
    batch: Batch,
    frequencies: Sequence[float],
    head_dim: int,
    magnitude: float = 1.0,
) -> torch.Tensor:
    """Rotates channels `i` and `i + len(frequencies)` of each head by `position * frequencies[i]`.

    Those are also multiplied by `magnitude`. A head's further channels stay as they are.
    """
    table, half = torch.tensor(frequencies, dtype=torch.float32, device=x.device), len(frequencies)
    angles = batch.positions(x.shape[1]).float()[..., None, None] * table
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    first, second, rest = x.float().unflatten(-1, (-1, head_dim)).tensor_split([half, 2 * half], -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return rotated.flatten(-2).to(x.dtype)


def _check_paging(check: Check, name: str, x: Any, cache: Any, batch: Any) -> Sizes:
    check.require(isinstance(cache, LayerCache), f"cache is {type(cache).__name__}, no LayerCache")
    shape, scales = cache.geometry, [quantizer.scale_count for quantizer in cache.quantizers]
    sizes = _check_heads(check, name, x, batch, shape.kv_head_count * shape.head_dim)
    table = check.axes("page_ids", check.tensor("page_ids", batch.page_ids, INDICES), 2, 2)
    rows = {sizes[0], table[0], batch.start_positions.shape[0], batch.seq_lens.shape[0]}
    check.require(len(rows) == 1, f"{name} is {sizes}, and the batch has another number of rows")
    pages = check.tensor("the cache", cache.pages, CODE_TYPES if scales else FLOATS)
    cause = f"the cache is {pages}, and a page has {shape.page_elements} elements"
    check.require(math.prod(pages[1:]) == shape.page_elements, cause)
    is_inside = not isinstance(cache.layer, int) or 0 <= cache.layer < shape.layer_count
    check.require(is_inside, f"a cache of {shape.layer_count} layers has no layer {cache.layer}")
    are_heads = len(scales) in (0, 2) and set(scales) <= {1, shape.kv_head_count}
    check.require(are_heads, f"keys and values each need one scale or one a head, not {scales}")
    for codes in (quantizer.dtype for quantizer in cache.quantizers):
        is_held = cache.pages.dtype == codes or (codes, cache.pages.dtype) == _HALVED
        check.for_export(is_held, f"a cache of {cache.pages.dtype} cannot hold {codes}")
    return sizes


def _check_cache_write(check: Check, k: Any, v: Any, cache: Any, batch: Any) -> None:
    keys, values = _check_paging(check, "k", k, cache, batch), check.tensor("v", v)
    wanted = [*keys[:2], cache.geometry.kv_head_count * cache.geometry.head_dim]
    check.require(keys == values == wanted, f"k is {keys} and v is {values}, not {wanted}")


@op(_check_cache_write)
def cache_write(k: torch.Tensor, v: torch.Tensor, cache: LayerCache, batch: Batch) -> None:
    """Stores, in place, the keys and values of the tokens that are not padding."""
    rows, tokens = batch.live(k.shape[1]).nonzero(as_tuple=True)
    positions = batch.start_positions[rows] + tokens
    pages = batch.page_ids[rows, positions // cache.geometry.stride]
    slots = positions % cache.geometry.stride
    for part, stored in enumerate(cache.keys_and_values()):
        new = (k, v)[part][rows, tokens]
        if cache.quantizers:
            new = encode(new, cache.quantizers[part].scale_of(new), stored.dtype)
        stored[pages, slots] = new.unflatten(-1, stored.shape[2:]).to(stored.dtype)


def _read_cache(cache: LayerCache, table: torch.Tensor, span: range) -> list[torch.Tensor]:
    """One sequence's keys and values at some positions, each f32 [span, kv heads, head_dim]."""
    first_page, first_slot = divmod(span.start, cache.geometry.stride)
    pages = table[first_page : -(-span.stop // cache.geometry.stride)]
    parts = [
        part[pages].flatten(0, 1).narrow(0, first_slot, len(span)).float()
        for part in cache.keys_and_values()
    ]
    for part, quantizer in zip(parts, cache.quantizers, strict=False):
        part *= quantizer.scale.to(part.device).reshape(-1, 1)
    return parts


def _first_key(position: torch.Tensor, window: int | None, chunk: int | None) -> torch.Tensor:
    first = torch.zeros_like(position) if chunk is None else position - position % chunk
    return first if window is None else first.maximum(position - (window - 1))


def _check_attention(check: Check, q: Any, cache: Any, batch: Any, **options: Any) -> None:
    heads = _check_paging(check, "q", q, cache, batch)[2] // cache.geometry.head_dim
    check.for_export(options["scale"] is not None, "scale is None")
    for name in ("window", "chunk"):
        if options[name] is not None:
            check.count(name, options[name], 1)
    if options["slopes"] is not None:
        check.fits("slopes", [len(options["slopes"])], [heads])


@op(_check_attention)
def paged_attention(
    q: torch.Tensor,
    cache: LayerCache,
    batch: Batch,
    scale: float,
    window: int | None = None,
    chunk: int | None = None,
    slopes: Sequence[float] | None = None,
    temperature: Temperature | None = None,
) -> torch.Tensor:
    """Causal attention, in f32, over what the cache holds. Padding gets zeros.

    A query sees the last `window` keys, its own included, and only those in its own block of
    `chunk` positions. Head `h` takes `slopes[h]` times a key's distance off its scaled score.
    """
    result = torch.zeros_like(q)
    spans = zip(batch.start_positions.tolist(), batch.seq_lens.tolist(), strict=True)
    for row, (start, stop) in enumerate(spans):
        if stop <= start:
            continue
        query_at = torch.arange(start, stop, device=q.device)[:, None]
        first_key = _first_key(query_at, window, chunk)
        span = range(int(first_key[0]), stop)
        key_at = torch.arange(span.start, stop, device=q.device)
        mask = (first_key <= key_at) & (key_at <= query_at)
        if slopes is not None:
            per_head = torch.tensor(slopes, device=q.device)[:, None, None]
            mask = (per_head * (key_at - query_at)).where(mask, -torch.inf)[None]
        queries = q[row, : stop - start].float()
        if temperature is not None:
            periods = (query_at + 1) // temperature.period
            queries = queries * (1 + temperature.strength * periods.log1p())
        parts = (
            queries.unflatten(-1, (-1, cache.geometry.head_dim)),
            *_read_cache(cache, batch.page_ids[row], span),
        )
        queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, scale=scale, enable_gqa=True
        )
        result[row, : stop - start] = attended[0].transpose(0, 1).flatten(1)
    return result
