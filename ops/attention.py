"""Attention over a paged cache. Heads lie side by side: activations are [N, L, heads * dim]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.registry import Op
from sharktank_like.support.errors import InputError
from sharktank_like.types.quantizers import encode


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by `1 + strength * log(1 + (position + 1) // period)`."""

    strength: float
    period: int

    def __post_init__(self) -> None:
        if self.period < 1:
            raise InputError(f"a temperature's period must be at least 1, not {self.period}")


@Op
def positions(tokens: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Where each of the [N, L] tokens stands in its sequence, as int64."""
    return batch.positions(tokens.shape[1])


@Op
def rotary(
    x: torch.Tensor,
    batch: Batch,
    frequencies: Sequence[float],
    head_dim: int,
    magnitude: float = 1.0,
) -> torch.Tensor:
    """Turns channels `i` and `i + len(frequencies)` of each head by `position * frequencies[i]`.

    Those are also multiplied by `magnitude`. A head's further channels stay as they are.
    """
    speeds, half = torch.tensor(frequencies, dtype=torch.float32, device=x.device), len(frequencies)
    angles = batch.positions(x.shape[1]).float()[..., None, None] * speeds
    cos, sin = angles.cos() * magnitude, angles.sin() * magnitude
    first, second, rest = x.float().unflatten(-1, (-1, head_dim)).tensor_split([half, 2 * half], -1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)
    return turned.flatten(-2).to(x.dtype)


@Op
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


def _first_seen(position: torch.Tensor, window: int | None, chunk: int | None) -> torch.Tensor:
    first = torch.zeros_like(position) if chunk is None else position - position % chunk
    return first if window is None else first.maximum(position - (window - 1))


@Op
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

    A query sees the last `window` keys, its own included, and only those in its own run of `chunk`
    positions. After scaling, head `h` takes `slopes[h]` times a key's distance off its score.
    """
    result = torch.zeros_like(q)
    spans = zip(batch.start_positions.tolist(), batch.seq_lens.tolist(), strict=True)
    for row, (start, stop) in enumerate(spans):
        if stop <= start:
            continue
        query_at = torch.arange(start, stop, device=q.device)[:, None]
        first_seen = _first_seen(query_at, window, chunk)
        seen = range(int(first_seen[0]), stop)
        key_at = torch.arange(seen.start, stop, device=q.device)
        mask = (first_seen <= key_at) & (key_at <= query_at)
        if slopes is not None:
            per_head = torch.tensor(slopes, device=q.device)[:, None, None]
            mask = (per_head * (key_at - query_at)).where(mask, -torch.inf)[None]
        queries = q[row, : stop - start].float()
        if temperature is not None:
            periods = (query_at + 1) // temperature.period
            queries = queries * (1 + temperature.strength * periods.log1p())
        parts = (
            queries.unflatten(-1, (-1, cache.geometry.head_dim)),
            *_read_cache(cache, batch.page_ids[row], seen),
        )
        queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, scale=scale, enable_gqa=True
        )
        result[row, : stop - start] = attended[0].transpose(0, 1).flatten(1)
    return result
