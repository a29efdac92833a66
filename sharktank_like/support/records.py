"""Frozen dataclasses from JSON, with their types checked.

msgspec cannot read our untagged unions, and passes over a dataclass's unknown fields; pydantic
would try each member. Running a bundle also needs only numpy and IREE.
"""

import functools
import json
import types
import typing
from dataclasses import asdict, fields, is_dataclass
from typing import Any, Literal, TypeVar

from sharktank_like.support.errors import InputError

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)


def to_json(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(record)))


def from_json(kind: type[T], value: object, where: str) -> T:
    """Builds a `kind` from what `to_json` gave. `where` names the value in errors."""
    return _convert(kind, value, where)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert(_member_for(arguments, value), value, where)
    if is_dataclass(kind) and isinstance(value, dict):
        return _convert_fields(kind, value, where)
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(arguments[0], v, f"{where}[{i}]") for i, v in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], v, f"{where}.{key}") for key, v in value.items()}
    if kind is float and type(value) is int:
        return float(value)
    if kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    expected = " or ".join(map(repr, arguments)) if origin is Literal else kind.__name__
    raise InputError(f"{where} should be {expected}, not {value!r:.60}")


def _member_for(options: tuple[Any, ...], value: object) -> Any:
    """Stored unions have no tag, so a record is known by its fields. No two members share one."""
    if value is None and type(None) in options:
        return type(None)
    for option in options:
        names = [f.name for f in fields(option)] if is_dataclass(option) else []
        if type(value) is option or (isinstance(value, dict) and value.keys() & names):
            return option
    return options[0]


def _convert_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    if unknown := sorted(value.keys() - known.keys()):
        raise InputError(f"{where} has an unknown field {unknown[0]!r}")
    for name, field in known.items():
        if name not in value and field.default is field.default_factory:  # both are MISSING
            raise InputError(f"{where} lacks the field {name!r}")
    hints = _field_types(kind)
    return kind(**{name: _convert(hints[name], v, f"{where}.{name}") for name, v in value.items()})
