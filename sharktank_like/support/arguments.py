"""Checks what a Python caller passes. Commands get the same from argparse."""

import difflib
import math
import operator
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from sharktank_like.support.errors import ArgumentError, InputError

Lora = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
"""An adapter, or several to merge in turn."""


def as_path(value: Any, name: str) -> Path:
    """Expands `~`, which a shell leaves in `--output=~/x`."""
    if not isinstance(value, str | os.PathLike) or not isinstance(os.fspath(value), str):
        raise wrong_type(name, "a path", value)
    if not os.fspath(value) or "\0" in os.fspath(value):
        raise InputError(f"{name} is not a path: {value!r:.60}")
    path = Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own fails on `~nobody`)
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, UnicodeError) as error:
        raise InputError(f"{name} cannot be used: {error}") from None
    return path


def as_paths(value: Any, name: str) -> tuple[str | os.PathLike[str], ...]:
    """None, one or a list. They stay as they are, since only a string can be a hub name."""
    values = () if value is None else value if isinstance(value, list | tuple) else (value,)
    for each in values:
        as_path(each, name)
    return tuple(values)


def as_whole(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, "a whole number", value)
    with suppress(TypeError):  # arrays have that method too
        return operator.index(value)
    raise wrong_type(name, "a whole number", value)


def as_number(value: Any, name: str) -> float:
    if not isinstance(value, bool) and hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not math.isnan(value):
                return float(value)
    raise wrong_type(name, "a number", value)


def as_switch(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer | None) or value not in (0, 1, None):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def as_text(value: Any, name: str) -> str:
    require_type(value, str, name, "a string")
    return value


def as_texts(value: Any, name: str) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise wrong_type(name, "a list of strings", value)
    return tuple(as_text(item, f"each of {name}") for item in value)


def require_type(value: object, kind: Any, name: str, expected: str) -> None:
    if not isinstance(value, kind):
        raise wrong_type(name, expected, value)


_CONVERSIONS = {int: as_whole, float: as_number, bool: as_switch, str: as_text}


def check_fields(options: Any) -> None:
    """Holds each plain field of a frozen record to its annotation."""
    for field in fields(options):
        name, value = field.name, getattr(options, field.name)
        for kind, convert in _CONVERSIONS.items():
            if field.type is kind or (field.type == kind | None and value is not None):
                object.__setattr__(options, name, convert(value, name))


def take_options(given: dict[str, Any], *records: Any) -> list[Any]:
    """Makes each options record of its own keywords, and refuses any other."""
    names = [[field.name for field in fields(record)] for record in records]
    refuse_unknown(given, [name for own in names for name in own])
    return [
        record(**{name: given[name] for name in own if name in given})
        for record, own in zip(records, names, strict=True)
    ]


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        close = difflib.get_close_matches(unknown[0], known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(known)}"
        raise ArgumentError(f"unexpected keyword argument {unknown[0]!r}; {hint}")


def wrong_type(name: str, expected: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} should be {expected}, not {value!r:.60}")
