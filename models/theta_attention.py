"""Stands in for nn.MultiheadAttention, which reads its weights and never calls a linear layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sharktank_like.support.errors import InputError

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class ThetaAttention(nn.Module):
    """Its projections begin as nn.Linears on the original's memory, to be replaced one by one."""

    _qkv_same_embed_dim = False
    """Tells torch's transformer layers that there is no packed weight for their fused path."""

    def __init__(self, original: nn.MultiheadAttention) -> None:
        super().__init__()
        self.embed_dim, self.kdim, self.vdim = original.embed_dim, original.kdim, original.vdim
        self.num_heads, self.head_dim = original.num_heads, original.head_dim
        self.batch_first, self.dropout = original.batch_first, original.dropout
        self.add_zero_attn = original.add_zero_attn
        self.bias_k, self.bias_v = original.bias_k, original.bias_v
        weights = (original.q_proj_weight, original.k_proj_weight, original.v_proj_weight)
        packed, bias = original.in_proj_weight, original.in_proj_bias
        self.q_proj, self.k_proj, self.v_proj = map(
            _linear,
            weights if packed is None else packed.chunk(3),
            [None] * 3 if bias is None else bias.chunk(3),
        )
        self.out_proj = original.out_proj

    @property
    def in_proj_weight(self) -> Tensor | None:
        if not self.embed_dim == self.kdim == self.vdim:
            return None
        return torch.cat((self.q_proj.weight, self.k_proj.weight, self.v_proj.weight))

    @property
    def in_proj_bias(self) -> Tensor | None:
        biases = self.q_proj.bias, self.k_proj.bias, self.v_proj.bias
        return None if biases[0] is None else torch.cat(biases)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise InputError("is_causal only describes attn_mask, so that must be given too")
        # Projecting comes before any reshaping, so that the layers are seen to share an input.
        q, k, v = map(self._batch_major, (self.q_proj(query), self.k_proj(key), self.v_proj(value)))
        mask = self._mask(attn_mask, key_padding_mask, q.dtype)
        if self.bias_k is not None and self.bias_v is not None:
            k, v, mask = _with_token(k, v, mask, self.bias_k, self.bias_v)
        if self.add_zero_attn:
            zeros = k.new_zeros(1, 1, self.embed_dim)
            k, v, mask = _with_token(k, v, mask, zeros, zeros)

        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(-1, -2)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout, self.training)
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout)

        y = self.out_proj(heads.transpose(1, 2).flatten(2))
        if query.dim() == 2:
            return y[0], None if weights is None else weights[0]
        return y if self.batch_first else y.transpose(0, 1).contiguous(), weights

    def _batch_major(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)

    def _mask(
        self, pairs: Tensor | None, padding: Tensor | None, dtype: torch.dtype
    ) -> Tensor | None:
        """What is added to the scores, which are [batch, heads, queries, keys]."""
        mask = None
        if pairs is not None:
            mask = _additive(pairs, dtype)
            mask = mask.unflatten(0, (-1, self.num_heads)) if mask.dim() == 3 else mask
        if padding is not None:
            keys = _additive(padding, dtype).reshape(-1, 1, 1, padding.shape[-1])
            mask = keys if mask is None else mask + keys
        return mask


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach())
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach())
    return layer


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Here True hides a key, which is the opposite of scaled_dot_product_attention's rule."""
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


def _with_token(
    k: Tensor, v: Tensor, mask: Tensor | None, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Appends a key and a value that every query sees."""
    k = torch.cat([k, key.expand(k.shape[0], 1, -1)], 1)
    v = torch.cat([v, value.expand(v.shape[0], 1, -1)], 1)
    return k, v, None if mask is None else functional.pad(mask, (0, 1))
