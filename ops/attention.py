"""Attention over a paged cache. Heads lie side by side: activations are [N, L, heads * dim]."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.registry import Op
from sharktank_like.types.quantizers import encode


@Op
def rotary(x: torch.Tensor, batch: Batch, frequencies: Sequence[float]) -> torch.Tensor:
    """Turns channels `i` and `i + dim/2` of each head by `position * frequencies[i]`."""
    speeds = torch.tensor(frequencies, dtype=torch.float32, device=x.device)
    angles = batch.positions(x.shape[1]).float()[..., None, None] * speeds
    cos, sin = angles.cos(), angles.sin()
    first, second = x.float().unflatten(-1, (-1, 2 * len(frequencies))).chunk(2, -1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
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


def _read_cache(cache: LayerCache, pages: torch.Tensor, length: int) -> list[torch.Tensor]:
    """One sequence's keys and values, each f32 [length, kv heads, head_dim]."""
    parts = [part[pages].flatten(0, 1)[:length].float() for part in cache.keys_and_values()]
    for part, quantizer in zip(parts, cache.quantizers, strict=False):
        part *= quantizer.scale.to(part.device).reshape(-1, 1)
    return parts


@Op
def paged_attention(q: torch.Tensor, cache: LayerCache, batch: Batch, scale: float) -> torch.Tensor:
    """Causal attention, in f32, over what the cache holds. Padding gets zeros."""
    result = torch.zeros_like(q)
    spans = zip(batch.start_positions.tolist(), batch.seq_lens.tolist(), strict=True)
    for row, (start, stop) in enumerate(spans):
        if stop <= start:
            continue
        pages = batch.page_ids[row, : -(-stop // cache.geometry.stride)]
        keys, values = _read_cache(cache, pages, stop)
        queries = q[row, : stop - start].unflatten(-1, (-1, cache.geometry.head_dim))
        positions = torch.arange(stop, device=q.device)
        queries, keys, values = (x.float().transpose(0, 1)[None] for x in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=positions <= positions[start:, None],
            scale=scale,
            enable_gqa=True,
        )
        result[row, : stop - start] = attended[0].transpose(0, 1).flatten(1)
    return result
