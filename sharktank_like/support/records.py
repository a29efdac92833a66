"""Frozen dataclasses from JSON, with their types checked.

This stands in for a validation library because running a bundle may need only numpy and IREE.
"""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, Literal, TypeVar

from sharktank_like.support.errors import InputError

T = TypeVar("T")

_field_types = functools.cache(typing.get_type_hints)


def to_json(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(dataclasses.asdict(record)))


def from_json(kind: type[T], value: object, where: str) -> T:
    """Builds a `kind` from what `to_json` gave. `where` names the value in errors."""
    return _convert(kind, value, where)


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _convert_union(arguments, value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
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


def _convert_union(options: tuple[Any, ...], value: Any, where: str) -> Any:
    errors = []
    for option in options:
        try:
            return _convert(option, value, where)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _convert_fields(kind: Any, value: dict[str, Any], where: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in value.keys() - fields.keys():
        raise InputError(f"{where} has an unknown field {name!r}")
    for name, field in fields.items():
        if name not in value and field.default is field.default_factory:  # both are MISSING
            raise InputError(f"{where} lacks the field {name!r}")
    hints = _field_types(kind)
    return kind(**{name: _convert(hints[name], v, f"{where}.{name}") for name, v in value.items()})
