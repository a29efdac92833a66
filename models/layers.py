"""A block's options, and the layers that it is made of. `forward` has their mathematics.

A layer is its own config: a frozen record with no weights, called as `layer(x, theta, step)`.
`nodes` tells what it expects of its Theta, and `inputs` what its linear nodes read.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from sharktank_like.models import forward
from sharktank_like.models.attention import Attention
from sharktank_like.models.feed_forward import FeedForward, MoE
from sharktank_like.models.nodes import (
    LinearNode,
    Node,
    NormNode,
    ParameterNode,
    RouterNode,
    SharedInput,
    TableNode,
)
from sharktank_like.models.norms import Norm
from sharktank_like.models.positions import Rotary
from sharktank_like.models.scope import Scope
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Geometry
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.errors import InputError
from sharktank_like.support.records import added
from sharktank_like.types.theta import Theta

__all__ = ["Attention", "Block", "FeedForward", "Mixture", "MoE", "Norm", "Residual", "Rotary"]

Mixture = MoE  # its name in release 0.1
Residual = Literal["sequential", "from_norm", "parallel", "parallel_one_norm"]
"""`from_norm` is sequential, but adds each update to the norm's result instead of its input.

In the parallel forms, the feed-forward layer does not see attention's update.
"""
BLOCK_INPUT = "input"
"""Stands for a tap, where linear nodes read the residual stream as it arrives."""


@dataclass(frozen=True)
class LayerEmbedding:
    """A third update of the stream, gated by a block's own embedding of each token."""

    vocabulary_size: int
    width: int
    activation: Activation

    def nodes(self, width: int) -> dict[str, Node]:
        return {
            "layer_embd": TableNode(self.vocabulary_size, self.width),
            "layer_embd_proj": RouterNode(self.width, width),
            "layer_embd_norm": NormNode(self.width),
            "layer_gate": LinearNode(self.width, width),
            "layer_down": LinearNode(width, self.width),
            "layer_post_norm": NormNode(width),
        }

    def inputs(self) -> list[SharedInput]:
        return [
            SharedInput("ffn_residual", ("layer_gate",), None),
            SharedInput("layer_hidden", ("layer_down",), None),
        ]


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward | MoE
    norm: Norm = Norm()  # noqa: RUF009 (it is frozen)
    residual: Residual = "sequential"
    pre_norms: bool = added(True)
    post_norms: bool = added(False)
    """Whether each update is normalized before it joins the stream."""
    update_factor: float = added(1.0)
    layer_embedding: LayerEmbedding | None = added(None)
    scales_output: bool = added(False)
    """Whether a learned number multiplies the stream at the end."""

    def __post_init__(self) -> None:
        if self.residual != "sequential" and not self.has_ffn_norm:
            raise InputError(f"the residual {self.residual} needs the block's norms before layers")

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        return forward.block(self, x, Scope(theta, step))

    @property
    def has_ffn_norm(self) -> bool:
        layer = self.feed_forward
        return self.pre_norms and not (isinstance(layer, MoE) and layer.own_norms)

    def nodes(self, width: int) -> dict[str, Node]:
        def norm(name: str, is_there: bool) -> dict[str, Node]:
            return {name: NormNode(width)} if is_there else {}

        return {
            **norm("attn_norm", self.pre_norms),
            **self.attention.nodes(width),
            **norm("attn_post_norm", self.post_norms),
            **norm(self._second_norm, self.has_ffn_norm),
            **self.feed_forward.nodes(width),
            **norm("ffn_post_norm", self.post_norms),
            **(self.layer_embedding.nodes(width) if self.layer_embedding else {}),
            **({"output_scale": ParameterNode((1,))} if self.scales_output else {}),
        }

    def inputs(self) -> list[SharedInput]:
        """One for each tap that linear nodes read, in the order in which the block runs."""
        # Rescaling a norm that feeds the residual stream would change the stream too.
        can_fold = self.pre_norms and self.residual != "from_norm"
        taps = (
            ("attn_norm", self._second_norm) if self.pre_norms else (BLOCK_INPUT, "attn_residual")
        )
        by_tap: dict[str, SharedInput] = {}
        for layer, tap in zip((self.attention, self.feed_forward), taps, strict=True):
            for new in layer.inputs(tap, tap if can_fold else None):
                earlier = by_tap[new.tap].readers if new.tap in by_tap else ()
                by_tap[new.tap] = replace(new, readers=earlier + new.readers)
        return [*by_tap.values(), *(self.layer_embedding.inputs() if self.layer_embedding else ())]

    def page_geometry(self, layer_count: int, stride: int) -> Geometry:
        return self.attention.page_geometry(layer_count, stride)

    @property
    def _second_norm(self) -> str:
        return "attn_norm" if self.residual == "parallel_one_norm" else "ffn_norm"
