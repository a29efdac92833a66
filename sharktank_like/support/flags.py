"""Checks for options records, whose errors name the command's flag."""

import shlex
from dataclasses import fields
from typing import Any

from sharktank_like.support.errors import InputError

FLOAT_TYPES = ("float32", "float16", "bfloat16")
_SHORT_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}


def type_name(dtype: object) -> str:
    """Accepts a torch dtype, its name, or a short name such as `f16`."""
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


def float_type_name(option: str, dtype: object) -> str:
    name = type_name(dtype)
    if name not in FLOAT_TYPES:
        raise InputError(
            f"{_flag(option)} is one of {', '.join(FLOAT_TYPES)}, not {name}; "
            "what is quantized is decided by the dataset"
        )
    return name


def as_flags(options: Any) -> list[str]:
    """The command line for the fields of an options record that are not at their defaults."""
    flags = []
    for field in fields(options):
        flag, value = _flag(field.name), getattr(options, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            flags.append(flag if value else flag.replace("--", "--no-"))
        elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):
            flags += [f"{flag}={item}" for item in value]
        else:
            flags.append(
                f"{flag}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            )
    return flags


def as_argument(path: object) -> str:
    """For a command that the user may paste."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))


def require_positive(option: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{_flag(option)} takes positive whole numbers, not {value!r}")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
