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
from sharktank_like.support.records import added
from sharktank_like.types.quantizers import CODE_TYPES, encode
from sharktank_like.types.tensors import InferenceTensor

_HALVED = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by `1 + strength * log(1 + (position + offset) // period)`."""

    strength: float
    period: int
    offset: int = added(1)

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
    shape = cache.geometry
    wanted = [[*keys[:2], shape.kv_head_count * dim] for dim in (shape.head_dim, shape.value_dim)]
    cause = f"k is {keys} and v is {values}, not {wanted[0]} and {wanted[1]}"
    check.require([keys, values] == wanted, cause)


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
    if options["sinks"] is not None:
        check.fits("sinks", check.weight("sinks", options["sinks"]), [heads])
    if options["soft_cap"] is not None:
        check.require(options["soft_cap"] > 0, f"soft_cap is {options['soft_cap']}, not positive")
    latent_q, width = options["latent_q"], cache.geometry.latent_width
    check.require((latent_q is None) == (width is None), "latent_q goes with a cache of latents")
    if width is not None:
        sizes = [*check.tensor("q", q)[:2], heads * width]
        check.fits("latent_q", check.tensor("latent_q", latent_q, [q.dtype]), sizes)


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
    soft_cap: float | None = None,
    sinks: InferenceTensor | None = None,
    latent_q: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention, in f32, over what the cache holds. Padding gets zeros.

    A query sees the last `window` keys, its own included, and only those in its own block of
    `chunk` positions. Head `h` takes `slopes[h]` times a key's distance off its scaled score,
    which is first squeezed to `soft_cap * tanh(score / soft_cap)`. `sinks[h]` is the score of one
    more key, whose value is zero. `latent_q` adds its product with the values to each score.
    """
    heads = [q.float().unflatten(-1, (-1, cache.geometry.head_dim))]
    if latent_q is not None:
        heads.append(latent_q.float().unflatten(-1, (-1, cache.geometry.value_dim)))
    all_queries, result = torch.cat(heads, -1), torch.zeros_like(heads[-1], dtype=q.dtype)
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
        queries = all_queries[row, : stop - start]
        if temperature is not None:
            periods = (query_at[..., None] + temperature.offset) // temperature.period
            queries = queries * (1 + temperature.strength * periods.log1p())
        keys, values = _read_cache(cache, batch.page_ids[row], span)
        keys = keys if latent_q is None else torch.cat([keys, values], -1)
        parts = [part.transpose(0, 1)[None] for part in (queries, keys, values)]
        if soft_cap is None and sinks is None and latent_q is None:  # quicker, and in less memory
            attended = functional.scaled_dot_product_attention(
                parts[0], parts[1], parts[2], attn_mask=mask, scale=scale, enable_gqa=True
            )
        else:
            attended = _attend_by_scores(parts, mask, scale, soft_cap, sinks)
        result[row, : stop - start] = attended[0].transpose(0, 1)
    return result.flatten(2)


def _attend_by_scores(
    parts: Sequence[torch.Tensor],
    mask: torch.Tensor,
    scale: float,
    soft_cap: float | None,
    sinks: InferenceTensor | None,
) -> torch.Tensor:
    queries, keys, values = parts
    by_head, by_kv_head = (*queries.shape[:3], -1), (1, keys.shape[1], -1)
    scores = (queries.reshape(*by_kv_head, keys.shape[-1]) @ keys.mT).view(by_head) * scale
    if soft_cap is not None:
        scores = (scores / soft_cap).tanh() * soft_cap
    scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.dequantize().to(scores.device)[:, None, None])
    weights = (scores - log_total).exp()
    return (weights.view(*by_kv_head, keys.shape[2]) @ values).view(by_head)
