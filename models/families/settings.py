"""Typed access to a checkpoint's config, with errors that name the option."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import LARGEST_SIZE
from sharktank_like.support.reporting import notice

T = TypeVar("T")
Options = dict[str, Any]


def under(prefix: str, values: Mapping[str, Any]) -> Options:
    return {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}


class Settings:
    """An option that is null counts as absent. One with no default is required."""

    def __init__(self, values: Mapping[str, Any], origin: str, prefix: str = "") -> None:
        self.given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self._origin, self._prefix = origin, prefix
        self._read: set[str] = set()
        self._usual_sizes: dict[str, int] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def with_defaults(self, **defaults: object) -> "Settings":
        """For options that are left out. One that is null stays so, which may turn it off."""
        result = Settings({**defaults, **self.given}, self._origin, self._prefix)
        result._usual_sizes = self._usual_sizes
        return result

    def with_options(self, **options: object) -> "Settings":
        """They replace the given ones."""
        result = Settings({**self.given, **options}, self._origin, self._prefix)
        result._usual_sizes = self._usual_sizes
        return result

    def with_usual_sizes(self, **sizes: int) -> "Settings":
        """Defaults that describe one particular model, so taking one is worth a notice."""
        result = self.with_defaults()
        result._usual_sizes = sizes
        return result

    def is_null(self, key: str) -> bool:
        return key in self.given and key not in self._values

    def spelling(self, *keys: str) -> str:
        """The first of an option's names that is used here, or else the last."""
        return next((key for key in keys if key in self), keys[-1])

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def size(self, key: str, default: int | None = None, most: int = LARGEST_SIZE) -> int:
        if key in self._usual_sizes and key not in self and not self.is_null(key):
            self._values[key] = usual = self._usual_sizes[key]
            notice(f"{self._origin} lacks {self._prefix}{key}; taking the default, {usual}")
        value = self._require(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not 0 < value <= most:
            self.refuse(key, f"it should be a whole number from 1 to {most}")
        return value

    def integer(self, key: str, default: int) -> int:
        """Unlike a size, it may be 0 or less."""
        value = self.get(key, default)
        if type(value) not in (int, float) or value % 1:
            self.refuse(key, "it should be a whole number")
        return int(value)

    def count(self, key: str, default: int, most: int = LARGEST_SIZE) -> int:
        """A size that may be 0."""
        return 0 if self.get(key, default) == 0 else self.size(key, default, most)

    def sizes(self, key: str, count: int) -> list[int]:
        """One for each of `count` blocks, or one for all."""
        if not isinstance(values := self.get(key), list):
            return [self.size(key)] * count
        if len(values) != count:
            self.refuse(key, f"it should list all {count} layers")
        return [self.with_options(**{key: value}).size(key) for value in values]

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def number(self, key: str, default: float | None = None) -> float:
        value = self._require(key, default)
        if type(value) not in (int, float) or not 1e-38 < value < 1e38:
            self.refuse(key, "it should be a positive number that float32 can hold")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._require(key, None)
        if not isinstance(values, list) or len(values) != count:
            self.refuse(key, f"it should list {count} numbers")
        return [self.with_options(**{key: value}).number(key) for value in values]

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "it should be true or false")
        return bool(value)

    def choice(
        self, key: str, options: Mapping[str, T], default: str | None = None, any_case: bool = False
    ) -> T:
        value = self._require(key, default)
        if any_case and isinstance(value, str):
            value = value.lower()
        if not isinstance(value, str) or value not in options:
            self.refuse(key, f"supported are {', '.join(options)}")
        return options[value]

    def per_block(
        self, key: str, options: Mapping[Any, T], default: Sequence[T], may_be_longer: bool = False
    ) -> list[T]:
        """A choice for each block. `default` tells how many there are."""
        values = self.get(key)
        if values in (None, []):
            return list(default)
        if may_be_longer and isinstance(values, list) and len(values) > len(default):
            notice(f"{self._describe(key)} is used only for the {len(default)} layers there are")
            values = values[: len(default)]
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

    def tolerate(self, **usual: object) -> None:
        """As `expect`, for options that transformers does not act on: a notice, and no refusal."""
        for key, value in usual.items():
            if self.get(key, value) != value:
                self.ignore(key)

    def unread(self, *harmless: str) -> list[str]:
        return sorted(self._values.keys() - self._read - set(harmless))

    def refuse_unread(self, *harmless: str) -> None:
        if unread := self.unread(*harmless):
            self.refuse(unread[0], "it may change what the model computes")

    def ignore(self, key: str, reason: str = "it changes nothing in transformers") -> None:
        notice(f"{self._describe(key)} is not used; {reason}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(f"{self._describe(key)} is not supported; {reason}")

    def _describe(self, key: str) -> str:
        return f"{self._origin}: {self._prefix}{key} = {self._values.get(key)!r:.80}"

    def _require(self, key: str, default: object) -> Any:
        value = self.get(key, default)
        if value is None:
            raise InputError(f"{self._origin} lacks {self._prefix}{key}")
        return value
