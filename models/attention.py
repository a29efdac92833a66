"""The attention layer."""

from dataclasses import dataclass, replace

import torch

from sharktank_like import ops
from sharktank_like.models.cache import cache_quantizers
from sharktank_like.models.linear import project, project_and_sum
from sharktank_like.models.nodes import LinearNode, Node, NormNode, SharedInput
from sharktank_like.models.norm import Norm
from sharktank_like.models.positions import Rotary
from sharktank_like.models.step import Step
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.paging import PageGeometry
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_HEAD_CHANNELS, MOST_HEADS, require_at_most
from sharktank_like.types.theta import Theta

_PROJECTIONS = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True)
class Attention:
    """The fields from `scale` on are as in `ops.paged_attention`."""

    head_count: int
    kv_head_count: int
    head_dim: int
    rotary: Rotary | None = Rotary()  # noqa: RUF009 (it is frozen)
    qk_norm: Norm | None = None
    """On each head of the queries and keys, before rotary."""
    scale: float | None = None
    """By default, one over the root of `head_dim`."""
    window: int | None = None
    chunk: int | None = None
    slopes: tuple[float, ...] | None = None
    temperature: Temperature | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        if min(self.head_count, self.kv_head_count) < 1 or self.head_count % self.kv_head_count:
            raise InputError(
                f"{self.head_count} attention heads cannot share {self.kv_head_count} KV heads"
            )
        require_at_most(self.head_count, MOST_HEADS, "the number of attention heads")
        require_at_most(self.head_dim, MOST_HEAD_CHANNELS, "the size of a head")
        for name in ("head_dim", "window", "chunk"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise InputError(f"attention's {name} must be at least 1, not {size}")
        if self.slopes is not None and len(self.slopes) != self.head_count:
            raise InputError(f"{len(self.slopes)} ALiBi slopes do not fit {self.head_count} heads")
        if self.rotary is not None:
            self.rotary.check(self.head_dim)

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        batch, cache = step.paging()
        cache = replace(cache, quantizers=cache_quantizers(theta))
        q, k, v = project(x, theta, step, *_PROJECTIONS)
        if self.qk_norm is not None:
            q = self.qk_norm(q, theta, step, "attn_q_norm")
            k = self.qk_norm(k, theta, step, "attn_k_norm")
        if self.rotary is not None:
            turning = self.rotary.frequencies(self.head_dim), self.head_dim, self.rotary.magnitude
            q = step.tap("rotary_q", ops.rotary(q, batch, *turning))
            k = step.tap("rotary_k", ops.rotary(k, batch, *turning))
        ops.cache_write(k, v, cache, batch)
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        attended = ops.paged_attention(
            q, cache, batch, scale, self.window, self.chunk, self.slopes, self.temperature
        )
        return project_and_sum(step.tap("attention", attended), theta, step, "attn_output")

    def nodes(self, width: int) -> dict[str, Node]:
        queries, keys = self.head_count * self.head_dim, self.kv_head_count * self.head_dim
        norms = ("attn_q_norm", "attn_k_norm") if self.qk_norm else ()
        return {
            "attn_q": LinearNode(queries, width),
            "attn_k": LinearNode(keys, width, cached_heads=self.kv_head_count),
            "attn_v": LinearNode(keys, width, cached_heads=self.kv_head_count),
            **dict.fromkeys(norms, NormNode(self.head_dim)),
            "attn_output": LinearNode(width, queries),
        }

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        return [
            SharedInput(tap, _PROJECTIONS, producer),
            SharedInput("attention", ("attn_output",), "attn_v"),
        ]

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return PageGeometry(layer_count, self.kv_head_count, self.head_dim, stride)
