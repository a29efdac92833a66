"""Replays the compiled calls in eager torch.

It goes block by block through all the calls, so that each weight is decoded once and then let go.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from sharktank_like.bundle.manifest import Manifest
from sharktank_like.bundle.pools import dtype_of
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.forward import ROUTER
from sharktank_like.models.step import Step
from sharktank_like.runtime.eager import batch_of, decoded_if_it_fits
from sharktank_like.support.heap import return_freed_memory
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import dtype_name, parse_dtype
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.theta import Theta
from sharktank_like.validation.local import LocalComparison
from sharktank_like.validation.scenario import Scenario
from sharktank_like.validation.tolerances import unwritten_cache


@dataclass
class _Run:
    """One way of running every call."""

    decoder: Decoder
    scenario: Scenario
    stride: int
    activation_dtype: torch.dtype
    cache_dtype: torch.dtype
    rounds_activations: bool = True
    comparisons: Sequence[LocalComparison] = ()
    routes_like: Sequence[LocalComparison] = ()
    states: list[torch.Tensor] = field(default_factory=list)
    embedded: dict[int, torch.Tensor] = field(default_factory=dict)
    shared_caches: dict[int, torch.Tensor] = field(default_factory=dict)

    def embed(self, theta: Theta) -> None:
        for number, call in enumerate(self.scenario.calls):
            tokens, step = torch.from_numpy(call.tokens), self._step(number, "embedding")
            self.states.append(self.decoder.embed(tokens, theta, step, self.activation_dtype))
        if any(block.layer_embedding for block in self.decoder.blocks):
            self.embedded = dict(enumerate(self.states))

    def block(self, index: int, theta: Theta) -> None:
        block, stage, pages = self.decoder.blocks[index], f"blk.{index}", self.decoder.page_plan()
        pool, owner = pages.pool_of(index), pages.owner_of(index)
        geometry = block.page_geometry(1, self.stride)
        shape = (self.scenario.page_counts[pool], geometry.page_elements)
        dtype = parse_dtype(dtype_of(pool, dtype_name(self.cache_dtype)))
        storage = unwritten_cache(shape, dtype) if owner == index else self.shared_caches[owner]
        if any(other.attention.shares_kv_with == index for other in self.decoder.blocks):
            self.shared_caches[index] = storage  # no call overwrites another's slots
        cache, theta = geometry.layer_in(storage, 0), self._own(theta)
        for number, (x, call) in enumerate(zip(self.states, self.scenario.calls, strict=True)):
            step = replace(
                self._step(number, stage, f"{stage}."),
                batch=batch_of(call, pool),
                cache=cache,
                tokens=torch.from_numpy(call.tokens),
                embedded=self.embedded.get(number),
            )
            self.states[number] = block(x, theta, step)
            if self.comparisons:
                self.comparisons[number].check_cache(stage, index, cache)

    def head(self, theta: Theta) -> list[torch.Tensor]:
        theta = self._own(theta)
        return [
            self.decoder.head(x, theta, self._step(n, "head"), every_token=call.kind == "score")
            for n, (x, call) in enumerate(zip(self.states, self.scenario.calls, strict=True))
        ]

    def _step(self, number: int, stage: str, prefix: str = "") -> Step:
        batch = batch_of(self.scenario.calls[number])
        if self.routes_like:
            return Step(batch, tap=self.routes_like[number].routing_tap(prefix))
        if not self.comparisons:
            return Step(batch)
        return Step(batch, tap=self.comparisons[number].tap(stage, prefix))

    def _own(self, theta: Theta) -> Theta:
        if self.rounds_activations:
            return theta
        return theta.transform(lambda leaf: None if isinstance(leaf, Quantizer) else leaf)


@dataclass(frozen=True)
class EagerLogits:
    """Per call, from runs that were left to themselves."""

    as_compiled: list[torch.Tensor]
    """With the bundle's dtypes and quantizers, and its choice of experts."""
    unrounded: list[torch.Tensor]
    """With the same weights, but no rounding of activations or cache."""
    freely_routed: list[torch.Tensor]
    """As `unrounded`, but with its own choice of experts."""


@torch.no_grad()
def replay(
    model: Model, manifest: Manifest, scenario: Scenario, comparisons: Sequence[LocalComparison]
) -> EagerLogits:
    """Makes the local comparisons, and returns what the end-to-end one needs."""
    common = model.decoder, scenario, manifest.options.block_seq_stride
    dtypes = (
        parse_dtype(manifest.activation_dtype),
        parse_dtype(model.cache_dtype(None, default=manifest.kv_cache_dtype)),
    )
    runs = [
        _Run(*common, *dtypes, comparisons=comparisons),
        _Run(*common, *dtypes, routes_like=comparisons),
        _Run(
            *common, torch.float32, torch.float32, rounds_activations=False, routes_like=comparisons
        ),
    ]
    if any(name.endswith(f".{ROUTER}") for name in model.decoder.nodes()):
        runs.append(_Run(*common, torch.float32, torch.float32, rounds_activations=False))
    outside_blocks = {key: node for key, node in model.theta.tree.items() if key != "blk"}
    ends = Theta(outside_blocks)
    for run in runs:
        run.embed(ends)
    for index in track(range(len(model.decoder.blocks)), "Comparing with eager torch"):
        theta = decoded_if_it_fits(model.theta("blk", index))
        for run in runs:
            run.block(index, theta)
        del theta  # before the next is decoded
        return_freed_memory()
    head = "output" if "output.weight" in ends else "token_embd"
    ends = Theta(outside_blocks | {head: decoded_if_it_fits(ends(head)).tree})
    logits = [run.head(ends) for run in runs]
    return EagerLogits(logits[1], logits[2], logits[-1])
