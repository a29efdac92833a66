"""What the kernels need to know of each chip, and the tiles that they use on it.

The tiles follow from each chip's registers and shared memory. None has been timed on a card.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    m: int
    """Rows of activations."""
    n: int
    """Output channels, or in attention, keys."""
    k: int
    """Input channels. In the table, their size in bytes."""
    warps: int = 4
    stages: int = 1
    """How many steps' loads are in flight."""


_FP4_TILES = Tiles(128, 128, 128, 8, 3)  # sm_100 scales no fewer than 128 channels


@dataclass(frozen=True)
class Chip:
    driver: str
    architecture: int | str
    lanes: int
    processors: int
    """SMs or CUs, of the first product with this chip."""
    shared_bytes: int
    fp8: torch.dtype | None
    """The fp8 type of its matrix instructions."""
    prefill: tuple[Tiles, ...]
    """From large to small. A product takes the first that fills the chip."""
    decoded: tuple[Tiles, ...]
    """The same, for weights that are decoded in the loop."""
    batch: Tiles
    """For the few rows of a batch in decode."""
    attention: Tiles
    fp4: tuple[str, ...] = ()
    """The layouts that its 4-bit matrix instructions take."""
    fp4_tiles: Tiles = _FP4_TILES
    stepped_rows: int = 128
    """The most rows in a tile whose sums are scaled after each step. More would spill."""


_KIB = 1024
_E4M3, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_MX, _MX_AND_NV = ("mxfp4",), ("mxfp4", "nvfp4")

_HOPPER = (  # wgmma takes no fewer than 64 channels
    (Tiles(128, 128, 128, 8, 4), Tiles(64, 64, 128, 4, 4)),
    (Tiles(128, 128, 128, 8, 3), Tiles(64, 64, 128, 4, 3)),
    Tiles(64, 64, 256, 4, 6),
    Tiles(128, 64, 0, 8, 3),
)
_BLACKWELL = (  # a thread reads a whole row of sums from tensor memory, so tiles have fewer rows
    (Tiles(64, 128, 128, 8, 4), Tiles(64, 64, 128, 4, 4)),
    (Tiles(64, 128, 128, 8, 3), Tiles(64, 64, 128, 4, 3)),
    *_HOPPER[2:],
)
_AMPERE = (
    (Tiles(128, 128, 128, 8, 3), Tiles(64, 64, 128, 4, 4)),
    (Tiles(128, 128, 64, 8, 3), Tiles(64, 64, 128, 4, 3)),
    Tiles(64, 32, 256, 4, 4),
    Tiles(128, 32, 0, 8, 3),
)
_CDNA = (
    (Tiles(256, 128, 128, 8, 2), Tiles(128, 128, 128, 4, 2), Tiles(64, 64, 256, 4, 2)),
    (Tiles(128, 128, 128, 8, 2), Tiles(64, 64, 128, 4, 2)),
    Tiles(64, 16, 512, 2, 2),
    Tiles(64, 64, 0, 4, 2),
)
_RDNA = (
    (Tiles(128, 128, 64, 8, 2), Tiles(64, 64, 128, 4, 2)),
    (Tiles(64, 128, 64, 8, 2), Tiles(64, 64, 64, 4, 2)),
    Tiles(32, 32, 128, 4, 2),
    Tiles(64, 16, 0, 4, 1),
)

CHIPS = {
    "gfx950": Chip(
        "hip", "gfx950", 64, 256, 160 * _KIB, _E4M3, *_CDNA, _MX, Tiles(128, 128, 128, 4, 2)
    ),
    "gfx942": Chip("hip", "gfx942", 64, 304, 64 * _KIB, _FNUZ, *_CDNA),
    "gfx1201": Chip("hip", "gfx1201", 32, 56, 64 * _KIB, _E4M3, *_RDNA),
    "gfx1100": Chip("hip", "gfx1100", 32, 96, 64 * _KIB, None, *_RDNA),
    "sm_120": Chip("cuda", 120, 32, 170, 99 * _KIB, _E4M3, *_AMPERE, _MX_AND_NV),
    "sm_100": Chip(
        "cuda", 100, 32, 148, 227 * _KIB, _E4M3, *_BLACKWELL, _MX_AND_NV, stepped_rows=32
    ),
    "sm_90": Chip("cuda", 90, 32, 132, 227 * _KIB, _E4M3, *_HOPPER, stepped_rows=64),
    "sm_89": Chip("cuda", 89, 32, 128, 99 * _KIB, _E4M3, *_AMPERE),
    "sm_80": Chip("cuda", 80, 32, 108, 99 * _KIB, None, *_AMPERE),  # an RTX 3090's memory
}
