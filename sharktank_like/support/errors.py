"""The errors that users are meant to see."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

_MOST_LINES = 8
_BLOCK_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class InputError(ValueError):
    """Something given cannot be used. The message names the cause and, if there is one, the cure.

    Commands print it and exit with status 2.
    """


class ArgumentError(InputError, TypeError):
    """An unknown keyword, or a value of the wrong type."""


class LostProcessError(ConnectionError):
    """Another process of a pipeline is gone. Commands print it and exit with status 2."""


class ValidationError(RuntimeError):
    """Compiled code does not compute what eager torch does. Commands exit with status 1."""

    def __init__(self, message: str, report: Any) -> None:
        super().__init__(f"{message}. {report.verdict()}")
        self.report = report


def raise_problems(heading: str, problems: Iterable[str]) -> None:
    """Raises one short error, if there are problems. Those that repeat per block are grouped."""
    groups = defaultdict(list)
    for problem in problems:
        groups[_BLOCK_NUMBER.sub("N", problem)].append(problem)
    lines = [
        first + (f" (and likewise in {len(rest)} more blocks)" if rest else "")
        for first, *rest in groups.values()
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    if lines:
        raise InputError("\n  ".join([f"{heading}:", *lines]))
