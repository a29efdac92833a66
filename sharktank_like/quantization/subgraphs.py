"""A model as the parts that are calibrated in turn: each block, then the head."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.layers import BLOCK_INPUT, Block, MoE
from sharktank_like.models.nodes import Node, SharedInput
from sharktank_like.models.step import Step, Tap
from sharktank_like.ops.paging import Batch
from sharktank_like.types.tensors import Leaf
from sharktank_like.types.theta import Theta

Tensors = dict[str, torch.Tensor]


@dataclass
class Sample:
    """On its way through the model, on the host."""

    tokens: torch.Tensor
    stream: torch.Tensor
    embedded: torch.Tensor | None
    caches: dict[int, torch.Tensor] = field(default_factory=dict)
    """Of the blocks whose keys and values later ones read."""

    @classmethod
    def of(cls, model: Model, ids: list[int]) -> "Sample":
        tokens, step = torch.tensor([ids]), Step(whole_sequence(len(ids), torch.device("cpu")))
        x = model.decoder.embed(tokens, model.theta, step, torch.float32)
        is_reread = any(block.layer_embedding for block in model.decoder.blocks)
        return cls(tokens, x, x.clone() if is_reread else None)


@dataclass(frozen=True)
class Subgraph:
    """Names are those within the subgraph: `prefix` makes them the model's."""

    prefix: str
    nodes: Mapping[str, Node]
    inputs: list[SharedInput]
    forward: Callable[[torch.Tensor, Theta, Tap, Sample], torch.Tensor]
    block: Block | None = None

    def own(self, leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
        """Its part of a model's leaves."""
        inside = {
            n.removeprefix(self.prefix): leaves[n] for n in leaves if n.startswith(self.prefix)
        }
        return {name: inside[name] for name in inside if name.rpartition(".")[0] in self.nodes}

    def run(
        self, sample: Sample, theta: Theta, device: torch.device
    ) -> tuple[torch.Tensor, Tensors]:
        """The result for one sample, and its intermediate results in order, by tap."""
        taps: Tensors = {}
        return self.forward(sample.stream.to(device), theta, taps.setdefault, sample), taps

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
    def final_norm(x: torch.Tensor, theta: Theta, tap: Tap, sample: Sample) -> torch.Tensor:
        return decoder.norm(x, theta, Step(tap=tap), "output_norm")

    subgraphs = []
    for index, block in enumerate(decoder.blocks):
        nodes, forward = block.nodes(decoder.width), functools.partial(_run_block, decoder, index)
        subgraphs.append(Subgraph(f"blk.{index}.", nodes, block.inputs(), forward, block))
    head = {name: decoder.nodes()[name] for name in ("output_norm", "output")}
    normed = SharedInput("output_norm", ("output",), "output_norm")
    return [*subgraphs, Subgraph("", head, [normed], final_norm)]


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def whole_sequence(length: int, device: torch.device) -> Batch:
    """One sequence from its start, on a single page."""
    zero = torch.zeros(1, dtype=torch.int64, device=device)
    return Batch(zero, zero + length, zero[None])


def _run_block(
    decoder: Decoder, index: int, x: torch.Tensor, theta: Theta, tap: Tap, sample: Sample
) -> torch.Tensor:
    block, owner = decoder.blocks[index], decoder.page_plan().owner_of(index)
    geometry = block.page_geometry(1, x.shape[1])
    if owner == index:  # as a copy, which autograd lets the block write to
        pages = x.new_empty(1, geometry.page_elements, requires_grad=x.requires_grad).clone()
    else:
        pages = sample.caches[owner]
    batch, cache = whole_sequence(x.shape[1], x.device), geometry.layer_in(pages.to(x.device), 0)
    embedded = None if sample.embedded is None else sample.embedded.to(x.device)
    step = Step(batch, cache, tap, tokens=sample.tokens.to(x.device), embedded=embedded)
    result = block(tap(BLOCK_INPUT, x), theta, step)
    if any(other.attention.shares_kv_with == index for other in decoder.blocks):
        sample.caches[index] = pages.cpu()
    return result
