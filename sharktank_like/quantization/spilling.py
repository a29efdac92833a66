"""Moves finished leaves out of memory, into a temporary file that is mapped back."""

import tempfile
from collections.abc import Mapping

import numpy as np

from sharktank_like.types.planes import Plane, raw_bytes
from sharktank_like.types.tensors import Leaf

_ALIGNMENT = 64


def spill(leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """The file has no name, so it goes when the leaves do, even if the process is killed."""
    if not leaves:
        return {}
    with tempfile.TemporaryFile() as file:
        offsets = {}
        for plane in (plane for leaf in leaves.values() for plane in leaf.planes.values()):
            offsets[plane] = file.tell()
            file.write(raw_bytes(plane.load()).data)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
        file.flush()
        data = np.asarray(np.memmap(file, np.uint8, mode="c")) if offsets else None

    def mapped(plane: Plane) -> Plane:
        assert data is not None
        content = data[offsets[plane] : offsets[plane] + plane.nbytes]
        return Plane.from_bytes(content, plane.dtype, plane.shape, "a calibrated tensor")

    return {name: leaf.map_planes(mapped) for name, leaf in leaves.items()}
