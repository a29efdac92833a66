"""Frozen dataclasses from JSON, with their types checked.

msgspec cannot read our untagged unions, and passes over a dataclass's unknown fields; pydantic
would try each member. Running a bundle also needs only numpy and IREE.
"""

import functools
import json
import types
import typing
from dataclasses import field, fields, is_dataclass
from typing import Any, Literal, TypeVar

from sharktank_like.support.errors import InputError

T = TypeVar("T")

_CLASS, _ADDED = "class", "added"
_field_types = functools.cache(typing.get_type_hints)


def added(default: T) -> T:
    """A field that is stored only when it is in use, so that older records keep their hash."""
    return field(default=default, metadata={_ADDED: True})


def to_json(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(record, default=_as_object))


def is_extended(record: Any) -> bool:
    """Whether its class is a user's own, derived from one of ours."""
    own, *bases = (kind.__module__.startswith("sharktank_like.") for kind in type(record).__mro__)
    return any(bases) and not own


def _as_object(record: Any) -> dict[str, Any]:
    named = {_CLASS: type(record).__name__} if is_extended(record) else {}
    values = ((each, getattr(record, each.name)) for each in fields(record))
    return named | {f.name: v for f, v in values if _ADDED not in f.metadata or v != f.default}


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
    if _CLASS in value:
        value = dict(value)
        kind = _subclass(kind, value.pop(_CLASS), where)
    known = {each.name: each for each in fields(kind)}
    if unknown := sorted(value.keys() - known.keys()):
        raise InputError(f"{where} has an unknown field {unknown[0]!r}")
    for name, each in known.items():
        if name not in value and each.default is each.default_factory:  # both are MISSING
            raise InputError(f"{where} lacks the field {name!r}")
    hints = _field_types(kind)
    return kind(**{name: _convert(hints[name], v, f"{where}.{name}") for name, v in value.items()})


def _subclass(kind: type, name: object, where: str) -> type:
    """The latest of that name. Nothing is imported, as that would run code that a file names."""
    family = [kind]
    for member in family:
        family += member.__subclasses__()
    if not (named := [member for member in family if member.__name__ == name]):
        raise InputError(f"{where} is a {name!r:.60}; import the module that defines it first")
    return named[-1]
