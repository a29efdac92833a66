"""A model as the parts that are calibrated in turn: each block, then the head."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.layers import Block, MoE
from sharktank_like.models.nodes import Node, SharedInput
from sharktank_like.models.step import Step, Tap
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.types.theta import Theta

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Subgraph:
    """Names are those within the subgraph: `prefix` makes them the model's."""

    prefix: str
    nodes: Mapping[str, Node]
    inputs: list[SharedInput]
    forward: Callable[[torch.Tensor, Theta, Tap], torch.Tensor]
    block: Block | None = None

    def run(self, x: torch.Tensor, theta: Theta) -> tuple[torch.Tensor, Tensors]:
        """The result for one sample, and its intermediate results in order, by tap."""
        taps: Tensors = {}
        return self.forward(x, theta, taps.setdefault), taps

    @property
    def moe(self) -> MoE | None:
        layer = self.block and self.block.feed_forward
        return layer if isinstance(layer, MoE) else None

    def origins(self, shared: SharedInput, width: int) -> torch.Tensor:
        """For each channel of an input, the channel of its producer that it comes from."""
        channels = torch.arange(width)
        if self.block is None or shared.producer != "attn_v":
            return channels
        attention = self.block.attention
        sharing, size = attention.head_count // attention.kv_head_count, attention.head_dim
        return channels // (sharing * size) * size + channels % size


def subgraphs_of(decoder: Decoder) -> list[Subgraph]:
    def final_norm(x: torch.Tensor, theta: Theta, tap: Tap) -> torch.Tensor:
        return decoder.norm(x, theta, Step(tap=tap), "output_norm")

    subgraphs = []
    for index, block in enumerate(decoder.blocks):
        nodes, forward = block.nodes(decoder.width), functools.partial(_run_block, block)
        subgraphs.append(Subgraph(f"blk.{index}.", nodes, block.inputs(), forward, block))
    head = {name: decoder.nodes()[name] for name in ("output_norm", "output")}
    normed = SharedInput("output_norm", ("output",), "output_norm")
    return [*subgraphs, Subgraph("", head, [normed], final_norm)]


def whole_sequence(length: int, device: torch.device) -> Batch:
    """One sequence from its start, on a single page."""
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    return Batch(zero, zero + length, zero[None])


def _run_block(block: Block, x: torch.Tensor, theta: Theta, tap: Tap) -> torch.Tensor:
    geometry = block.page_geometry(1, x.shape[1])
    cache = LayerCache(x.new_empty(1, geometry.page_elements), geometry, 0)
    return block(x, theta, Step(whole_sequence(x.shape[1], x.device), cache, tap))
