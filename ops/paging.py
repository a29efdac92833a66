"""Where tokens stand in their sequences, and where their keys and values are kept."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from sharktank_like.types.quantizers import StaticScaledQuantizer

KEYS, VALUES = 0, 1

Array: TypeAlias = Any
"""A torch tensor, or while tracing, a symbol."""


class Batch(NamedTuple):
    """Describes the N rows of a call, all in int64."""

    start_positions: Array
    """[N]: the position of each row's first new token."""
    seq_lens: Array
    """[N]: each row's length with its new tokens. What lies past it is padding."""
    page_ids: Array
    """[N, B]: each row's pages, in order."""

    def positions(self, length: int) -> torch.Tensor:
        return self.start_positions[:, None] + torch.arange(length, device=self.seq_lens.device)

    def live(self, length: int) -> torch.Tensor:
        """[N, length]: which tokens are not padding."""
        return self.positions(length) < self.seq_lens[:, None]


class Geometry(ABC):
    """A page holds every layer, a layer some parts, and a part something for each KV head."""

    layer_count: int
    kv_head_count: int

    @property
    @abstractmethod
    def part_sizes(self) -> tuple[int, ...]:
        """For one head."""

    @abstractmethod
    def layer_in(self, pages: Array, layer: int) -> "LayerCache | LayerState": ...

    @property
    def layer_elements(self) -> int:
        return self.kv_head_count * sum(self.part_sizes)

    @property
    def page_elements(self) -> int:
        return self.layer_count * self.layer_elements

    def parts(self, pages: torch.Tensor, layer: int) -> list[torch.Tensor]:
        """Views, each [pages, kv heads, the part's size]."""
        own = pages.view(len(pages), self.layer_count, -1)[:, layer]
        ends = [0, *itertools.accumulate(self.kv_head_count * size for size in self.part_sizes)]
        # Not `split`: autograd follows no write through one of several results.
        parts = [own[:, start:stop] for start, stop in itertools.pairwise(ends)]
        return [part.unflatten(1, (self.kv_head_count, -1)) for part in parts]


@dataclass(frozen=True)
class PageGeometry(Geometry):
    """A page holds `stride` tokens of every layer:

        [layer][keys:   [kv head][head_dim][stride],
                values: [kv head][stride][value_dim]]

    Keys are transposed so that both of attention's products run along contiguous memory.
    """

    layer_count: int
    kv_head_count: int
    head_dim: int
    stride: int
    latent_width: int | None = None

    @property
    def value_dim(self) -> int:
        return self.latent_width or self.head_dim

    @property
    def part_sizes(self) -> tuple[int, ...]:
        return self.head_dim * self.stride, self.value_dim * self.stride

    def head_offset(self, part: int, head: Any) -> Any:
        """Where a head's keys or values begin in a layer."""
        return head * self.part_sizes[part] + part * self.kv_head_count * self.part_sizes[KEYS]

    def layer_in(self, pages: Array, layer: int) -> "LayerCache":
        return LayerCache(pages, self, layer)


@dataclass(frozen=True)
class StateGeometry(Geometry):
    """A page holds one sequence's state in every recurrent layer:

    [layer][the convolution's inputs: [position % history][channels],
            memories: [head][head_dim][value_dim]]
    """

    layer_count: int
    head_count: int
    kv_head_count: int
    head_dim: int
    value_dim: int
    history: int

    @property
    def group(self) -> int:
        return self.head_count // self.kv_head_count

    @property
    def head_channels(self) -> int:
        """A key head's query, key and values."""
        return 2 * self.head_dim + self.group * self.value_dim

    @property
    def channels(self) -> int:
        return self.kv_head_count * self.head_channels

    @property
    def part_sizes(self) -> tuple[int, ...]:
        return *(self.head_channels,) * self.history, self.group * self.head_dim * self.value_dim

    def layer_in(self, pages: Array, layer: int) -> "LayerState":
        return LayerState(pages, self, layer)


@dataclass(frozen=True)
class LayerState:
    """One layer's part of the states. A batch's `page_ids` has one page for each row."""

    pages: Array
    geometry: StateGeometry
    layer: int

    def histories_and_memories(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two views: [pages, history, channels], and [pages, heads, head_dim, value_dim]."""
        shape, size = self.geometry, self.geometry.history * self.geometry.channels
        own = self.pages.view(len(self.pages), shape.layer_count, -1)[:, self.layer]
        memories = own[:, size:].unflatten(1, (-1, shape.head_dim, shape.value_dim))
        return own[:, :size].unflatten(1, (shape.history, -1)), memories


@dataclass(frozen=True)
class LayerCache:
    """One layer's part of the cache."""

    pages: Array
    """[pages, page_elements]: the whole cache."""
    geometry: PageGeometry
    layer: int
    quantizers: tuple[StaticScaledQuantizer, ...] = ()
    """For keys and for values, if the cache holds codes."""

    @property
    def is_halved(self) -> bool:
        """A target with fnuz in place of e4m3fn keeps the same bits, which mean half as much."""
        return bool(self.quantizers) and self.pages.dtype != self.quantizers[0].dtype

    def keys_and_values(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two views, each [pages, stride, kv heads, channels]."""
        shape = self.geometry
        keys, values = shape.parts(self.pages, self.layer)
        keys, values = (
            keys.unflatten(-1, (-1, shape.stride)),
            values.unflatten(-1, (shape.stride, -1)),
        )
        return keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3)
