"""Attention without a cache. Heads lie side by side: activations are [N, L, heads * dim]."""

from numbers import Real
from typing import Any

import torch
from torch.nn import functional

from sharktank_like.ops.checks import Check
from sharktank_like.ops.registry import op


def _check_attend(
    check: Check, q: Any, k: Any, v: Any, head_dim: Any, scale: Any, mask: Any, causal: Any
) -> None:
    check.count("head_dim", head_dim, 1)
    check.require(isinstance(scale, Real), f"scale should be a number, not {scale!r}")
    check.choice("causal", causal, [False, True])
    given = {"q": q, "k": k, "v": v}
    queries, keys, values = (check.axes(n, check.tensor(n, x), 3, 3) for n, x in given.items())
    shapes = f"q is {queries}, k is {keys} and v is {values}"
    check.require(keys == values and queries[0] == keys[0], f"{shapes}, which do not match")
    check.for_export("?" not in (queries[2], keys[2]), f"{shapes}, but widths must be fixed")
    are_heads = keys[2] > 0 and keys[2] % head_dim == 0 and queries[2] % keys[2] == 0
    check.require(are_heads, f"{shapes}, which are not groups of heads of {head_dim}")
    check.for_export(q.dtype == k.dtype == v.dtype, f"q, k and v are not all {q.dtype}")
    if mask is not None:
        sizes = check.axes("mask", check.tensor("mask", mask, [torch.float32]), 4, 4)
        check.require(mask.dtype.is_floating_point, f"mask is added, so it cannot be {mask.dtype}")
        whole = [queries[0], queries[2] // head_dim, queries[1], keys[1]]
        fits = all(size in (1, wanted) for size, wanted in zip(sizes, whole, strict=True))
        check.require(fits, f"mask is {sizes}, which does not fit {whole}")
        check.for_export(sizes[3] == whole[3], f"mask is {sizes}, and needs a column for each key")


@op(_check_attend)
def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    head_dim: int,
    scale: float,
    mask: torch.Tensor | None = None,
    causal: bool = False,
) -> torch.Tensor:
    """Torch's `scaled_dot_product_attention` in f32, with neighbouring heads sharing a KV head.

    `mask` is added to the scaled scores. If `causal`, query `i` sees only the keys up to `i`. A
    query whose scores are all -inf gets zeros.
    """
    queries, keys, values = (
        x.float().unflatten(-1, (-1, head_dim)).transpose(1, 2) for x in (q, k, v)
    )
    if mask is not None and causal:  # torch takes only one of the two
        query_at, key_at = (torch.arange(x.shape[1], device=q.device) for x in (q, k))
        mask, causal = mask.where(key_at <= query_at[:, None], -torch.inf), False
    attended = functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=None if mask is None else mask.float(),
        is_causal=causal,
        scale=scale,
        enable_gqa=q.shape[2] != k.shape[2],
    )
    return attended.transpose(1, 2).flatten(2).to(q.dtype)
