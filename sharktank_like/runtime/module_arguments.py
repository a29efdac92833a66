"""Checks a call of a compiled module, whose kernels trust their arguments."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sharktank_like.bundle import structure
from sharktank_like.bundle.example import numpy_type
from sharktank_like.bundle.manifest import FreeSize, Interface, Port
from sharktank_like.runtime.transfers import Array
from sharktank_like.support.errors import ArgumentError, InputError

Given = Sequence[tuple[str, Any]]
"""For each port, what the caller calls it, and its value."""


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def bind(interface: Interface, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
    """An argument that was a constant at export may be left out."""
    taken = f"the module was exported with {', '.join(interface.arguments)}"
    if len(args) > len(interface.parameters):
        raise ArgumentError(f"{len(args)} positional arguments are too many; {taken}")
    values = dict(zip(interface.parameters, args, strict=False))
    if twice := values.keys() & kwargs.keys():
        raise ArgumentError(f"{min(twice)} is given twice")
    values |= kwargs
    for name in values:
        if name not in interface.arguments:
            raise ArgumentError(f"unexpected argument {name!r}; {taken}")
    found: dict[int, tuple[str, Any]] = {}
    for name, expected in interface.arguments.items():
        if name in values:
            found |= structure.tensors_in(expected, values[name], name)
        elif structure.labels_in(expected, name):
            raise ArgumentError(f"the argument {name} is missing; {taken}")
    return [found[number] for number in sorted(found)]


def as_arrays(interface: Interface, ports: Sequence[Port], given: Given) -> list[Array]:
    arrays, roots = [], dict[str, tuple[int, str]]()
    for port, (label, value) in zip(ports, given, strict=True):
        array = _converted(label, _as_array(label, value), numpy_type(port.dtype))
        problem = f"{label} has the shape {list(array.shape)}"
        fixed = [(s, n) for s, n in zip(port.shape, array.shape, strict=False) if type(s) is int]
        if array.ndim != len(port.shape) or any(size != own for size, own in fixed):
            shape = ", ".join(map(str, port.shape))
            raise InputError(f"{problem}, and the module takes [{shape}]")
        for name, own in zip(port.shape, array.shape, strict=True):
            if isinstance(name, str):
                size = interface.sizes[name]
                root = _root_of(size, own, f"{problem}, and its {name}")
                first, other = roots.setdefault(size.root, (root, label))
                if root != first:
                    raise InputError(f"{problem}, but {size.root} is {first} in {other}")
        if (rows := interface.index_limits.get(port.name)) is not None:
            outside = array[(array < 0) | (array >= rows)]
            if outside.size:
                raise InputError(f"{label} holds {outside[0]}, and indexes a table of {rows} rows")
        arrays.append(array)
    return arrays


def _root_of(size: FreeSize, own: int, subject: str) -> int:
    root, rest = divmod(own - size.offset, size.factor)
    if own < size.least or own > (size.most or own) or rest:
        steps = f", in steps of {size.factor}" * (size.factor > 1)
        span = f"from {size.least} to {size.most}" if size.most else f"{size.least} or more"
        raise InputError(f"{subject} should be {span}{steps}")
    return root


def _as_array(label: str, value: Any) -> Array:
    try:
        if not is_tensor(value):
            return np.asarray(value)
        dtype, flat = str(value.dtype).removeprefix("torch."), value.detach().cpu().reshape(-1)
        bits = flat.clone(memory_format=sys.modules["torch"].contiguous_format)
        return (
            bits.view(sys.modules["torch"].uint8)
            .numpy()
            .view(numpy_type(dtype))
            .reshape(value.shape)
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"{label} should be a tensor or an array: {error}") from None


def _converted(label: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Floats are rounded to the port's type. Integers must fit it."""
    if _kind(array.dtype) != _kind(dtype):
        raise ArgumentError(f"{label} should be a tensor of {dtype}, not of {array.dtype}")
    converted = array.astype(dtype, order="C", copy=False)
    if converted is not array and _kind(dtype) == "integer" and (converted != array).any():
        raise InputError(f"{label} holds numbers that {dtype} cannot")
    return converted


def _kind(dtype: np.dtype[Any]) -> str:
    return "float" if "float" in dtype.name else "integer" if dtype.kind in "iu" else dtype.name
