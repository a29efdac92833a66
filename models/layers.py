"""The layers of a decoder block.

A layer is its own config: a frozen record with no weights, called as `layer(x, theta, step)`.
`nodes` tells what it expects of its Theta.
"""

import functools
import math
from dataclasses import dataclass, replace

import torch

from sharktank_like import ops
from sharktank_like.models.cache import cache_quantizers
from sharktank_like.models.linear import project, project_and_sum
from sharktank_like.models.nodes import LinearNode, Node, NormNode
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import PageGeometry
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.errors import InputError
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Norm:
    epsilon: float = 1e-5

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, name: str) -> torch.Tensor:
        return step.tap(name, ops.rms_norm(x, theta.tensor(name, "weight"), self.epsilon))


@dataclass(frozen=True)
class Rotary:
    base: float = 10000.0
    divisors: tuple[float, ...] | None = None
    """Slows each frequency down. Linear and Llama 3 scaling both come to this."""

    def frequencies(self, dim: int) -> tuple[float, ...]:
        return _frequencies(self, dim)


@functools.cache
def _frequencies(rotary: Rotary, dim: int) -> tuple[float, ...]:
    # In f32, as the models were trained: far into a context, the rounding shows.
    speeds = 1 / rotary.base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return tuple((speeds / torch.tensor(rotary.divisors or 1.0)).tolist())


@dataclass(frozen=True)
class Attention:
    head_count: int
    kv_head_count: int
    head_dim: int
    rotary: Rotary = Rotary()

    def __post_init__(self) -> None:
        if min(self.head_count, self.kv_head_count) < 1 or self.head_count % self.kv_head_count:
            raise InputError(
                f"{self.head_count} attention heads cannot share {self.kv_head_count} KV heads"
            )
        if self.head_dim < 2 or self.head_dim % 2:
            raise InputError(f"rotary positions need an even head size, not {self.head_dim}")
        divisors = self.rotary.divisors
        if divisors is not None and len(divisors) != self.head_dim // 2:
            raise InputError(f"{len(divisors)} rotary factors do not fit head size {self.head_dim}")
        if not all(0 < number < math.inf for number in (self.rotary.base, *(divisors or ()))):
            raise InputError("the rotary base and scaling factors must be positive and finite")

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        batch, cache = step.paging()
        cache = replace(cache, quantizers=cache_quantizers(theta))
        q, k, v = project(x, theta, step, "attn_q", "attn_k", "attn_v")
        frequencies = self.rotary.frequencies(self.head_dim)
        q = step.tap("rotary_q", ops.rotary(q, batch, frequencies))
        k = step.tap("rotary_k", ops.rotary(k, batch, frequencies))
        ops.cache_write(k, v, cache, batch)
        attended = step.tap("attention", ops.paged_attention(q, cache, batch, self.head_dim**-0.5))
        return project_and_sum(attended, theta, step, "attn_output")

    def nodes(self, width: int) -> dict[str, Node]:
        queries, keys = self.head_count * self.head_dim, self.kv_head_count * self.head_dim
        return {
            "attn_q": LinearNode(queries, width),
            "attn_k": LinearNode(keys, width, cached_heads=self.kv_head_count),
            "attn_v": LinearNode(keys, width, cached_heads=self.kv_head_count),
            "attn_output": LinearNode(width, queries),
        }

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return PageGeometry(layer_count, self.kv_head_count, self.head_dim, stride)


@dataclass(frozen=True)
class FeedForward:
    hidden_width: int
    activation: Activation = "silu"

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        gate, up = project(x, theta, step, "ffn_gate", "ffn_up")
        hidden = step.tap("ffn_hidden", ops.gate(gate, up, self.activation))
        return project_and_sum(hidden, theta, step, "ffn_down")

    def nodes(self, width: int) -> dict[str, Node]:
        return {
            "ffn_gate": LinearNode(self.hidden_width, width),
            "ffn_up": LinearNode(self.hidden_width, width),
            "ffn_down": LinearNode(width, self.hidden_width),
        }


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward
    norm: Norm = Norm()

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        update = self.attention(self.norm(x, theta, step, "attn_norm"), theta, step)
        x = step.tap("attn_residual", ops.add(x, update))
        update = self.feed_forward(self.norm(x, theta, step, "ffn_norm"), theta, step)
        return step.tap("ffn_residual", ops.add(x, update))

    def nodes(self, width: int) -> dict[str, Node]:
        return {
            "attn_norm": NormNode(width),
            **self.attention.nodes(width),
            "ffn_norm": NormNode(width),
            **self.feed_forward.nodes(width),
        }

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return self.attention.page_geometry(layer_count, stride)
