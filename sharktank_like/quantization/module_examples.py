"""From a caller's example inputs to calls of a torch module."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sharktank_like.bundle.quantize_options import DEFAULT_SAMPLES
from sharktank_like.support.arguments import wrong_type
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

_FORMS = "a tensor, a tuple of arguments or a mapping of keyword arguments"


@dataclass(frozen=True)
class Example:
    label: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> None:
        try:
            model(*_copied(self.args), **_copied(self.kwargs))
        except InputError as error:
            raise InputError(f"{self.label}: {error}") from None
        except Exception as error:  # the model's code may raise anything
            raise InputError(f"the model fails on {self.label}: {error!r}") from error


def read_examples(calibration: Any, count: int | None) -> list[Example]:
    """The first `count`. They are kept, since each is run several times."""
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes | os.PathLike) or not isinstance(calibration, Iterable):
        raise wrong_type("calibration", f"example inputs, each {_FORMS}", calibration)
    rest = iter(calibration)
    taken = itertools.islice(rest, count or DEFAULT_SAMPLES)
    examples = [_example(f"calibration example {n}", given) for n, given in enumerate(taken, 1)]
    if not examples:
        raise InputError("calibration holds no examples")
    if count is None and next(rest, None) is not None:
        notice(f"only the first {DEFAULT_SAMPLES} examples are used; calibration_samples sets that")
    if count is not None and len(examples) < count:
        notice(f"calibration gives only {len(examples)} of {count} examples")
    return examples


def _example(label: str, given: Any) -> Example:
    if isinstance(given, Tensor):
        given = (given,)
    if isinstance(given, tuple | list):  # a DataLoader makes lists of tuples
        return Example(label, _copied(tuple(given)), {})
    if isinstance(given, Mapping):
        return Example(label, (), _copied(dict(given)))
    raise wrong_type(label, _FORMS, given)


def _copied(value: Any) -> Any:
    """A model may write to its input, and a generator may fill the same tensor again."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return value
