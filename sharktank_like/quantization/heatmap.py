"""Draws each layer's KL divergence, with a column for each block."""

from pathlib import Path

import numpy as np

from sharktank_like.quantization.sensitivity import Sensitivity
from sharktank_like.support.errors import InputError

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_COLOUR_RANGE = 1000


def picture_format(path: Path) -> str:
    if (kind := path.suffix.lower().removeprefix(".")) not in _FORMATS:
        raise InputError(f"{path} should end in one of .{', .'.join(_FORMATS)}")
    return kind


def draw_heatmap(result: Sensitivity, path: Path, kind: str) -> None:
    from matplotlib import colors, figure  # slow to import

    cells = {_place(layer.name): layer.kl for layer in result.layers}
    blocks = sorted({block for block, _ in cells}, key=lambda name: (len(name), name))
    rows = sorted({row for _, row in cells})
    grid = np.array([[cells.get((block, row), np.nan) for block in blocks] for row in rows])
    most = max(cells.values()) or 1.0
    least = float(np.clip(min(cells.values()), most / _COLOUR_RANGE, most / 2))

    picture = figure.Figure((4 + len(blocks) / 4, 1.5 + len(rows) / 3), layout="constrained")
    axes = picture.subplots()
    image = axes.imshow(grid.clip(least), "magma_r", colors.LogNorm(least, most), aspect="auto")
    axes.set_xticks(range(len(blocks)), blocks, fontsize="small")
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="block", title=f"Each layer alone in {result.scheme}")
    picture.colorbar(image, label="KL divergence, nats")
    picture.savefig(path, format=kind, dpi=150)


def _place(name: str) -> tuple[str, str]:
    """The block and the layer in it."""
    block, _, layer = name.removeprefix("blk.").rpartition(".")
    return block or "head", layer
