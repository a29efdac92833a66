"""What the probes of all stages returned for one call, by the unsharded model's names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from sharktank_like.bundle.manifest import ADDEND, CachePiece, Extent, Probe, TapPiece
from sharktank_like.types.planes import Plane


@dataclass
class Observation:
    _pieces: dict[str, list[tuple[int, Plane]]] = field(default_factory=dict)
    _caches: list[tuple[CachePiece, Plane]] = field(default_factory=list)

    def add(self, probe: Probe, results: Mapping[str, Plane], caches: Sequence[CachePiece]) -> None:
        planes = [results[port.name] for port in probe.signature.results]
        for name, pieces in probe.taps.items():
            self._pieces[name] = [(piece.position, _part(planes, piece)) for piece in pieces]
        self._caches += [(cache, results[cache.name]) for cache in caches]

    def pieces(self, name: str) -> list[tuple[int, torch.Tensor]]:
        """Each rank's columns, and where they begin. Ranks may hold copies of the same ones."""
        pieces = [(position, plane.load()) for position, plane in self._pieces.get(name, ())]
        if pieces and pieces[0][0] == ADDEND:
            return [(0, torch.stack([piece for _, piece in pieces]).sum(0))]
        return pieces

    def tap(self, name: str) -> torch.Tensor:
        pieces = dict(self.pieces(name))
        parts = [pieces[position] for position in sorted(pieces)]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0].clone()

    def logits(self) -> torch.Tensor:
        return self.tap("logits" if "logits" in self._pieces else "output")

    def caches(self, block: int) -> Iterator[tuple[Extent, torch.Tensor]]:
        """Each rank's KV heads, and this block's part of its pages."""
        for piece, plane in self._caches:
            if block in piece.layers:
                layers = plane.load().unflatten(1, (len(piece.layers), -1))
                yield piece.kv_heads, layers[:, piece.layers.index(block)]


def _part(planes: Sequence[Plane], piece: TapPiece) -> Plane:
    plane = planes[piece.result]
    return plane.narrow(-1, piece.columns.span) if piece.columns.count else plane
