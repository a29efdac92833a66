"""What a layer is told about the call that it is part of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sharktank_like.ops.paging import Batch, LayerCache, LayerState
from sharktank_like.ops.registry import Op
from sharktank_like.support.errors import InputError

Tap = Callable[[str, torch.Tensor], torch.Tensor]
AllReduce = Callable[[Op[..., torch.Tensor], torch.Tensor], torch.Tensor]


def _pass_through(name: str, value: torch.Tensor) -> torch.Tensor:
    return value


@dataclass(frozen=True)
class Step:
    batch: Batch | None = None
    cache: LayerCache | LayerState | None = None
    tap: Tap = _pass_through
    """Sees each intermediate result by name, and returns what the layer goes on with.

    Export uses it to expose these results, and validation to put the compiled ones in their place.
    There is at most one quantizer between two taps, and it comes right after the first.
    """
    all_reduce: AllReduce | None = None
    """Combines all ranks' parts with `ops.add` or `ops.maximum`. None on one device."""
    first_token: int = 0
    """Where this rank's share of the vocabulary begins."""
    tokens: torch.Tensor | None = None
    embedded: torch.Tensor | None = None
    """What the first block was given. Only blocks with an embedding of their own get these two."""
    last_token_only: bool = False
    """Whether nothing reads a block's result for the other tokens, so that it may drop them."""

    def paging(self) -> tuple[Batch, LayerCache]:
        assert self.batch and isinstance(self.cache, LayerCache), "attention needs a cache"
        return self.batch, self.cache

    def state(self) -> tuple[LayerState, Batch]:
        assert self.batch and isinstance(self.cache, LayerState), "the delta rule needs a state"
        return self.cache, self.batch

    def embedding(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.tokens is None or self.embedded is None:
            raise InputError("a block with an embedding of its own runs only in a whole decoder")
        return self.tokens, self.embedded
