"""Attention's options, and what it expects of its Theta."""

from dataclasses import dataclass, replace

import torch

from sharktank_like.models import forward
from sharktank_like.models.delta import DeltaRule
from sharktank_like.models.latent import Latent
from sharktank_like.models.nodes import (
    CacheNode,
    LinearNode,
    Node,
    NormNode,
    ParameterNode,
    SharedInput,
)
from sharktank_like.models.norms import Norm
from sharktank_like.models.positions import Rotary
from sharktank_like.models.scope import Scope
from sharktank_like.models.step import Step
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.paging import Geometry, PageGeometry
from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_HEAD_CHANNELS, MOST_HEADS, require_at_most
from sharktank_like.support.records import added
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Attention:
    """The fields from `scale` to `soft_cap` are as in `ops.paged_attention`."""

    head_count: int
    kv_head_count: int
    head_dim: int
    rotary: Rotary | None = Rotary()  # noqa: RUF009 (it is frozen)
    qk_norm: Norm | None = None
    """On each head of the queries and keys, before rotary."""
    scale: float | None = None
    """By default, one over the root of a key's size."""
    window: int | None = None
    chunk: int | None = None
    slopes: tuple[float, ...] | None = None
    temperature: Temperature | None = None
    soft_cap: float | None = added(None)
    qk_norm_sizes: tuple[int, ...] | None = added(None)
    """Makes `qk_norm` span all heads. These divide the queries' and the keys' sums of squares."""
    v_norm: Norm | None = added(None)
    sinks: bool = added(False)
    """Whether each head has a learned score that takes a share of the softmax."""
    gated: bool = added(False)
    """Whether the sigmoid of one more projection multiplies the heads' results."""
    shares_kv_with: int | None = added(None)
    """The earlier block whose keys and values it reads, having none of its own."""
    latent: Latent | None = added(None)
    delta_rule: DeltaRule | None = added(None)

    def __post_init__(self) -> None:
        check_fields(self)
        if min(self.head_count, self.kv_head_count) < 1 or self.head_count % self.kv_head_count:
            raise InputError(
                f"{self.head_count} attention heads cannot share {self.kv_head_count} KV heads"
            )
        require_at_most(self.head_count, MOST_HEADS, "the number of attention heads")
        require_at_most(
            max(self.head_dim, self.value_dim), MOST_HEAD_CHANNELS, "the size of a head"
        )
        for name in ("head_dim", "window", "chunk"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise InputError(f"attention's {name} must be at least 1, not {size}")
        if self.slopes is not None and len(self.slopes) != self.head_count:
            raise InputError(f"{len(self.slopes)} ALiBi slopes do not fit {self.head_count} heads")
        if self.rotary is not None:
            self.rotary.check(self.head_dim)
        if self.latent and self.kv_head_count != 1:
            raise InputError(f"latent attention has one KV head, not {self.kv_head_count}")
        self._refuse_idle_options()

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        if variant := self.latent or self.delta_rule:
            return variant.attend(self, x, Scope(theta, step))
        return forward.attention(self, x, Scope(theta, step))

    @property
    def value_dim(self) -> int:
        """Of what the cache or the state holds."""
        if self.latent:
            return self.latent.width
        return self.delta_rule.value_dim if self.delta_rule else self.head_dim

    @property
    def score_scale(self) -> float:
        size = self.head_dim + (self.latent.key_dim if self.latent else 0)
        return size**-0.5 if self.scale is None else self.scale

    @property
    def reach(self) -> int | None:
        """The most keys that a query sees, its own included."""
        return min(filter(None, (self.window, self.chunk)), default=None)

    @property
    def projections(self) -> tuple[str, ...]:
        own = ("attn_k", "attn_v") if self.shares_kv_with is None else ()
        return ("attn_q", *own, *(("attn_gate",) if self.gated else ()))

    def nodes(self, width: int) -> dict[str, Node]:
        if variant := self.latent or self.delta_rule:
            return variant.nodes(self, width)
        queries, keys = self.head_count * self.head_dim, self.kv_head_count * self.head_dim
        has_keys, nodes = self.shares_kv_with is None, dict[str, Node]()
        cached = LinearNode(keys, width, cached_heads=self.kv_head_count)
        nodes["attn_q"] = LinearNode(queries, width)
        nodes["attn_k"] = nodes["attn_v"] = cached if has_keys else CacheNode(self.kv_head_count)
        if self.gated:
            nodes["attn_gate"] = LinearNode(queries, width)
        if self.qk_norm:
            nodes["attn_q_norm"] = NormNode(queries if self.qk_norm_sizes else self.head_dim)
        if self.qk_norm and has_keys:
            nodes["attn_k_norm"] = NormNode(keys if self.qk_norm_sizes else self.head_dim)
        if self.v_norm and has_keys:
            nodes["attn_v_norm"] = NormNode(self.head_dim)
        if self.sinks:
            nodes["attn_sinks"] = ParameterNode((self.head_count,))
        return nodes | {"attn_output": LinearNode(width, queries)}

    def inputs(self, tap: str, producer: str | None) -> list[SharedInput]:
        if variant := self.latent or self.delta_rule:
            return variant.inputs(tap, producer)
        values = None if self.v_norm or self.shares_kv_with is not None else "attn_v"
        return [
            SharedInput(tap, self.projections, producer),
            SharedInput("attn_gated" if self.gated else "attention", ("attn_output",), values),
        ]

    def page_geometry(self, layer_count: int, stride: int) -> Geometry:
        if self.delta_rule:
            return self.delta_rule.geometry(self, layer_count)
        latent_width = self.latent.width if self.latent else None
        return PageGeometry(layer_count, self.kv_head_count, self.head_dim, stride, latent_width)

    def with_norm_over_all_heads(self, norm: Norm) -> "Attention":
        sizes = self.head_count * self.head_dim, self.kv_head_count * self.head_dim
        return replace(self, qk_norm=norm, qk_norm_sizes=sizes)

    def _refuse_idle_options(self) -> None:
        idle = ["qk_norm", "v_norm", "sinks", "gated", "shares_kv_with"]
        if self.delta_rule:
            idle += ["latent", "rotary", "scale", "window", "chunk", "slopes", "temperature"]
            idle += ["soft_cap"]
        for name in idle if self.latent or self.delta_rule else ():
            if getattr(self, name) is not None and getattr(self, name) is not False:
                kind = "the delta rule" if self.delta_rule else "latent attention"
                raise InputError(f"attention's {name} does not go with {kind}")
