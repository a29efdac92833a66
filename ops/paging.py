"""Where tokens stand in their sequences, and where their keys and values are kept."""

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


@dataclass(frozen=True)
class PageGeometry:
    """A page holds `stride` tokens of every layer:

        [layer][keys:   [kv head][head_dim][stride],
                values: [kv head][stride][head_dim]]

    Keys are transposed so that both of attention's products run along contiguous memory.
    """

    layer_count: int
    kv_head_count: int
    head_dim: int
    stride: int

    @property
    def head_elements(self) -> int:
        return self.head_dim * self.stride

    @property
    def layer_elements(self) -> int:
        return 2 * self.kv_head_count * self.head_elements

    @property
    def page_elements(self) -> int:
        return self.layer_count * self.layer_elements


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
        """Two views, each [pages, stride, kv heads, head_dim]."""
        shape = self.geometry
        layers = self.pages.view(len(self.pages), shape.layer_count, 2, shape.kv_head_count, -1)
        keys = layers[:, self.layer, 0].unflatten(-1, (shape.head_dim, shape.stride))
        values = layers[:, self.layer, 1].unflatten(-1, (shape.stride, shape.head_dim))
        return keys.permute(0, 3, 1, 2), values.permute(0, 2, 1, 3)
