"""A decoder block, and the layers that it is made of.

A layer is its own config: a frozen record with no weights, called as `layer(x, theta, step)`.
`nodes` tells what it expects of its Theta, and `inputs` what its linear nodes read.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from sharktank_like import ops
from sharktank_like.models.attention import Attention
from sharktank_like.models.feed_forward import FeedForward, MoE
from sharktank_like.models.nodes import Node, NormNode, SharedInput
from sharktank_like.models.norm import Norm
from sharktank_like.models.positions import Rotary
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import PageGeometry
from sharktank_like.types.theta import Theta

__all__ = ["Attention", "Block", "FeedForward", "Mixture", "MoE", "Norm", "Residual", "Rotary"]

Mixture = MoE  # its name in release 0.1

Residual = Literal["sequential", "from_norm", "parallel", "parallel_one_norm"]
"""`from_norm` is sequential, but adds each update to the norm's result instead of its input.

In the parallel forms, the feed-forward layer does not see attention's update.
"""


@dataclass(frozen=True)
class Block:
    attention: Attention
    feed_forward: FeedForward | MoE
    norm: Norm = Norm()  # noqa: RUF009 (it is frozen)
    residual: Residual = "sequential"

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step) -> torch.Tensor:
        from_norm = self.residual == "from_norm"
        normed = self.norm(x, theta, step, "attn_norm")
        update = self.attention(normed, theta, step)
        middle = step.tap("attn_residual", ops.add(normed if from_norm else x, update))
        if self.residual != "parallel_one_norm":
            source = x if self.residual == "parallel" else middle
            normed = self.norm(source, theta, step, "ffn_norm")
        update = self.feed_forward(normed, theta, step)
        return step.tap("ffn_residual", ops.add(normed if from_norm else middle, update))

    def nodes(self, width: int) -> dict[str, Node]:
        return {
            "attn_norm": NormNode(width),
            **self.attention.nodes(width),
            self._second_norm: NormNode(width),
            **self.feed_forward.nodes(width),
        }

    def inputs(self) -> list[SharedInput]:
        """One for each tap that linear nodes read, in the order in which the block runs."""
        by_tap: dict[str, SharedInput] = {}
        for layer, norm in ((self.attention, "attn_norm"), (self.feed_forward, self._second_norm)):
            # Rescaling a norm that feeds the residual stream would change the stream too.
            for new in layer.inputs(norm, None if self.residual == "from_norm" else norm):
                earlier = by_tap[new.tap].readers if new.tap in by_tap else ()
                by_tap[new.tap] = replace(new, readers=earlier + new.readers)
        return list(by_tap.values())

    def page_geometry(self, layer_count: int, stride: int) -> PageGeometry:
        return self.attention.page_geometry(layer_count, stride)

    @property
    def _second_norm(self) -> str:
        return "attn_norm" if self.residual == "parallel_one_norm" else "ffn_norm"
