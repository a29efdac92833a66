"""Errors that name what cannot be exported, and the line of the user's code that does it."""

import functools
import itertools
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.fx import Node
from torch.fx.proxy import TracerBase

from sharktank_like.export.graphs.nodes import name_of
from sharktank_like.support.errors import InputError

_PACKAGE = Path(__file__).parents[2]
_LIBRARIES = (
    Path(torch.__file__).parent,
    _PACKAGE,
    Path(traceback.__file__).with_name("contextlib.py"),
)
_FRAME = re.compile(r'File "([^"]+)", line (\d+),')
_MOST_LINES, _WIDTH = 8, 300
DATA_DEPENDENT = (
    "Python would need the values in a tensor, which are not known at export; "
    "use tensor ops of fixed shapes, such as torch.where"
)


@contextmanager
def recording_places() -> Iterator[None]:
    """Left to itself, torch records only the frames of functions that are named `forward`."""

    def users_frames(tracer: object, frames: traceback.StackSummary) -> traceback.StackSummary:
        inside = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
        return traceback.StackSummary.from_list([f for f in inside if _is_users(f.filename)])

    with mock.patch.object(TracerBase, "_filter_traceback_frames", users_frames):
        yield


def place_in(stack_trace: str | None) -> str:
    """From a node's record of the frames that made it."""
    return _users_place(_FRAME.findall(stack_trace or ""))


def refusal(node: Node, reason: str) -> InputError:
    return _refusal(name_of(node), node.meta.get("place", ""), reason)


def failed_export(error: Exception) -> InputError:
    """For what `torch.export` raised."""
    frames = list(traceback.walk_tb(error.__traceback__))
    place = _users_place((frame.f_code.co_filename, line) for frame, line in frames)
    op = None
    for frame, _ in frames:  # torch's modes call the function that they intercept `func`
        if _is_users(frame.f_code.co_filename):
            op = None
        elif op is None and frame.f_code.co_name == "__torch_function__":
            op = getattr(frame.f_locals.get("func"), "__name__", None)
    is_data_dependent = "DataDependent" in type(error).__name__
    reason = DATA_DEPENDENT if is_data_dependent else _summary(error)
    return _refusal(op or "the code", place, reason)


def _refusal(op: str, place: str, reason: str) -> InputError:
    return InputError(f"{op}{place and f' at {place}'} cannot be exported: {reason}")


def _summary(error: Exception) -> str:
    text = str(error).split("\n\nThe error above occurred")[0]
    lines = [re.sub(r" ?For more information, run with.*", "", line) for line in text.splitlines()]
    return "\n  ".join([line.strip()[:_WIDTH] for line in lines if line.strip()][:_MOST_LINES])


def _users_place(frames: Iterable[tuple[str, object]]) -> str:
    """The innermost that is neither torch's nor ours."""
    places = [f"{file}:{line}" for file, line in frames if _is_users(file)]
    return places[-1] if places else ""


@functools.cache
def _is_users(file: str) -> bool:
    is_generated = file.startswith(("<eval_with_key", "<frozen"))
    return not is_generated and not any(map(Path(file).is_relative_to, _LIBRARIES))
