"""Typed access to a checkpoint's config, with errors that name the option."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import LARGEST_SIZE

T = TypeVar("T")


class Settings:
    """An option that is null counts as absent. One with no default is required."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self._given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self._origin, self._prefix = origin, prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def with_defaults(self, **defaults: object) -> "Settings":
        """For options that are left out. One that is null stays so, which may turn it off."""
        return Settings({**defaults, **self._given}, self._origin, self._prefix)

    def spelling(self, *keys: str) -> str:
        """The first of an option's names that is used here, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        value = self._require(key, default)
        if type(value) is not int or not 0 < value <= most:
            self.refuse(key, f"it should be a whole number from 1 to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._require(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it should be a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it should be true or false")
        return bool(value)

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self._require(key, default)
        if not isinstance(value, str) or value not in options:
            self.refuse(key, f"supported are {', '.join(options)}")
        return options[value]

    def per_block(self, key: str, options: Mapping[Any, T], default: Sequence[T]) -> list[T]:
        """A choice for each block. `default` tells how many there are."""
        values = self.get(key)
        if values in (None, []):
            return list(default)
        if not isinstance(values, list) or len(values) != len(default):
            self.refuse(key, f"it should list all {len(default)} layers")
        if not all(value in list(options) for value in values):
            self.refuse(key, f"supported are {', '.join(map(str, options))}")
        return [options[value] for value in values]

    def block_numbers(self, key: str, default: Sequence[int]) -> Sequence[int]:
        values = self.get(key, list(default))
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            self.refuse(key, "it should list layers' numbers")
        return values

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it should be an object")
        return Settings(value, self._origin, f"{self._prefix}{key}.")

    def expect(self, **supported: object) -> None:
        """Refuses any other value of options that we implement in only one way."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                self.refuse(key, "leave it out" if value is None else f"only {value!r} is")

    def refuse_unread(self, *harmless: str) -> None:
        for key in sorted(self._values.keys() - self._read - set(harmless)):
            self.refuse(key, "it may change what the model computes")

    def refuse(self, key: str, reason: str) -> NoReturn:
        option = f"{self._prefix}{key} = {self._values.get(key)!r:.80}"
        raise InputError(f"{self._origin}: {option} is not supported; {reason}")

    def _require(self, key: str, default: object) -> Any:
        value = self.get(key, default)
        if value is None:
            raise InputError(f"{self._origin} lacks {self._prefix}{key}")
        return value
