"""The example call in a torch module's bundle: its inputs, and what eager torch made of them."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from sharktank_like.bundle.folder import EXAMPLE, Bundle
from sharktank_like.bundle.manifest import FORWARD, Port
from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError

Arrays = list[NDArray[Any]]


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def read_example(bundle: Bundle) -> tuple[Arrays, Arrays]:
    """In the order of the entry's arguments and results."""
    path, signature = bundle.folder / EXAMPLE, bundle.manifest.stages[0].entries[FORWARD]
    entries = irpa.read(path)

    def read(ports: Sequence[Port]) -> Arrays:
        arrays = []
        for port in ports:
            entry, dtype = entries.get(port.name), numpy_type(port.dtype)
            stored = entry and entry.type
            if not entry or not stored or entry.size != math.prod(stored.shape) * dtype.itemsize:
                raise InputError(f"{path} is damaged, or is another bundle's")
            arrays.append(entry.read().view(dtype).reshape(stored.shape).copy())
        return arrays

    return read(signature.arguments), read(signature.results)
