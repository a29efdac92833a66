"""How tensors nest in a torch module's arguments and results, as JSON.

{"tensor": 0}                     the first tensor of the flat list
{"constant": 1.5}                 what was fixed at export
{"tuple": [...]}, {"list": [...]}
{"keys": [...], "values": [...]}  a dict, or with "class", a dataclass or a named tuple
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from sharktank_like.support.errors import ArgumentError, InputError

_CONSTANTS = (bool, int, float, str, type(None))


class Output(dict[Any, Any]):
    """Stands in for a class that is not imported. Its fields go by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def describe(value: Any, tensors: Sequence[Any], where: str) -> Any:
    for number, tensor in enumerate(tensors):
        if value is tensor:
            return {"tensor": number}
    if isinstance(value, _CONSTANTS):
        return {"constant": value}
    if (fields := _fields_of(value)) is not None and all(isinstance(k, str | int) for k in fields):
        values = [describe(item, tensors, f"{where}[{key!r}]") for key, item in fields.items()]
        kind = {"class": [type(value).__module__, type(value).__qualname__]}
        return {"keys": list(fields), "values": values} | (kind if _is_record(type(value)) else {})
    if isinstance(value, list | tuple):
        items = [describe(item, tensors, f"{where}[{n}]") for n, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    raise InputError(
        f"{where} is a {type(value).__name__}; a compiled module takes and gives tensors and plain "
        "constants, in tuples, lists, dicts and dataclasses"
    )


def rebuild(structure: Any, tensors: Sequence[Any]) -> Any:
    if "tensor" in structure:
        return tensors[structure["tensor"]]
    if "constant" in structure:
        return structure["constant"]
    fields = {key: rebuild(item, tensors) for key, item in _children(structure).items()}
    if "keys" not in structure:
        return list(fields.values()) if "list" in structure else tuple(fields.values())
    if "class" not in structure:
        return fields
    record = _imported_class(*structure["class"])
    return record(**fields) if record else Output(fields)


def tensors_in(structure: Any, value: Any, where: str) -> dict[int, tuple[str, Any]]:
    """By their numbers, with where each stands. Everything else must be as it was at export."""
    if "tensor" in structure:
        return {structure["tensor"]: (where, value)}
    if "constant" in structure:
        if not isinstance(value, _CONSTANTS) or value != structure["constant"]:
            fixed = structure["constant"]
            raise InputError(
                f"{where} was fixed to {fixed!r} at export, so it cannot be {value!r:.60}"
            )
        return {}
    expected = _children(structure)
    if "keys" in structure:
        given, shape = _fields_of(value), f"have the keys {list(expected)}"
    else:
        given = dict(enumerate(value)) if isinstance(value, list | tuple) else None
        shape = f"be a list or tuple of {len(expected)}"
    if given is None or given.keys() != expected.keys():
        raise ArgumentError(f"{where} should {shape}, as it did at export")
    parts = (tensors_in(item, given[key], f"{where}[{key!r}]") for key, item in expected.items())
    return {number: found for part in parts for number, found in part.items()}


def labels_in(structure: Any, where: str) -> dict[int, str]:
    """What to call each tensor."""
    if "tensor" in structure:
        return {structure["tensor"]: where}
    parts = (labels_in(item, f"{where}[{key!r}]") for key, item in _children(structure).items())
    return {number: label for part in parts for number, label in part.items()}


def _children(structure: Any) -> dict[Any, Any]:
    if "keys" in structure:
        return dict(zip(structure["keys"], structure["values"], strict=True))
    return dict(enumerate(structure.get("list") or structure.get("tuple") or ()))


def _fields_of(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value._asdict() if _is_record(type(value)) else None


def _is_record(kind: Any) -> bool:
    is_named_tuple = isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields")
    return is_named_tuple or (isinstance(kind, type) and dataclasses.is_dataclass(kind))


def _imported_class(module: str, name: str) -> Any:
    """Never imports: that would run code that a manifest names, and may well bring torch."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if _is_record(found) else None
