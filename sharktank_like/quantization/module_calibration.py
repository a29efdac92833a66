"""Calibrates a torch module, whose structure is known only from watching it run.

One run of the examples finds the layers' order, and which of them share an input. Each further
run gathers the statistics of as many inputs as fit in a budget. All of them see the float model.
"""

import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sharktank_like.bundle.scheme_catalog import NVFP4, Scheme
from sharktank_like.quantization.balancing import find_factors
from sharktank_like.quantization.fitting import NodeFitter
from sharktank_like.quantization.module_examples import Example
from sharktank_like.quantization.module_layers import Leaves, LinearLayers, materialized
from sharktank_like.quantization.observing import Observed
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.rounding import rounded_node
from sharktank_like.quantization.selection import Plan
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.support.errors import InputError
from sharktank_like.support.heap import return_freed_memory
from sharktank_like.support.reporting import track
from sharktank_like.types.tensors import PrimitiveTensor

_BUDGET_BYTES = 2**30
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _Input:
    readers: list[str]
    """The layers that were given the very same tensors, every time."""
    width: int
    needs_gram: bool


class _SeenEnough(BaseException):
    """Ends a run early. It is no Exception, which a model might catch."""


def calibrate_module(
    found: LinearLayers, plan: Plan, examples: Sequence[Example], report: QuantizationReport
) -> Iterator[tuple[str, Leaves]]:
    """Each planned layer, and its rounded leaves."""
    calibrator = _Calibrator(found, plan, examples, report)
    inputs = calibrator.find_inputs()
    reached = {name for shared in inputs for name in shared.readers}
    for name in (name for name in plan if name not in reached):
        yield name, calibrator.plain(name, "no calibration example reached it")
    for group in track(_within_budget(inputs), "Calibrating"):
        statistics = calibrator.observe(group)
        for shared in group:
            yield from calibrator.fit(shared, statistics.pop(shared.readers[0]))
        return_freed_memory()


class _Calibrator:
    def __init__(
        self,
        found: LinearLayers,
        plan: Plan,
        examples: Sequence[Example],
        report: QuantizationReport,
    ) -> None:
        self._found, self._plan, self._examples, self._report = found, plan, examples, report
        self._layers = {
            name: found.replacement(name, found.float_leaves(name), "none") for name in plan
        }
        # A copy of its own, so that whatever running leaves in a model stays out of the result.
        self._model = found.copy_with(self._layers)
        self._calls: list[Counter[str]] = [Counter() for _ in examples]
        """For each example, how often it calls each layer."""

    def find_inputs(self) -> list[_Input]:
        """In order of execution."""
        numbering, inputs_of = _Numbering(), defaultdict[str, list[int]](list)

        def note(example: int, name: str, x: Tensor) -> None:
            self._calls[example][name] += 1
            inputs_of[name].append(numbering.of(x))

        self._watch(list(self._plan), note)
        readers = defaultdict(list)
        for name, numbers in inputs_of.items():
            readers[tuple(numbers)].append(name)
        return [
            _Input(
                names,
                self._layers[names[0]].in_features,
                any(self._plan[name].needs_gram for name in names),
            )
            for names in readers.values()
        ]

    def observe(self, group: Sequence[_Input]) -> dict[str, Statistics]:
        """By each input's first reader."""
        statistics = {
            shared.readers[0]: Statistics(shared.width, _HOST, gram=shared.needs_gram, drift=False)
            for shared in group
        }
        calls_left = [sum(calls[name] for name in statistics) for calls in self._calls]

        def add(example: int, name: str, x: Tensor) -> None:
            tokens = x.detach().reshape(-1, x.shape[-1]).float()
            if not tokens.square().sum().isfinite():
                raise InputError(f"the input of {_label(name)} holds NaN or overflows")
            statistics[name].add(tokens)
            calls_left[example] -= 1
            if calls_left[example] == 0:
                raise _SeenEnough

        self._watch(list(statistics), add)
        return statistics

    def fit(self, shared: _Input, statistics: Statistics) -> Iterator[tuple[str, Leaves]]:
        self._report.calibration_tokens = max(self._report.calibration_tokens, statistics.count)
        if not statistics.amax.any():
            for name in shared.readers:
                yield name, self.plain(name, "calibration gave it nothing but zeros")
            return
        by_method = defaultdict(list)
        for name in shared.readers:
            by_method[self._plan[name].balancing].append(name)
        for names in by_method.values():
            weights = [self._layers[name].matrix().float().contiguous() for name in names]
            factors = _factors(weights, statistics, self._plan[names[0]])
            for name, weight in zip(names, weights, strict=True):
                leaves = self._layers[name].theta.flatten()
                if factors is not None:
                    weight, leaves["premul_input"] = weight * factors, PrimitiveTensor(1 / factors)
                fitter = NodeFitter(_label(name), self._plan[name], self._report)
                leaves |= fitter.fit(weight, Observed(statistics, []), factors)
                yield name, materialized(leaves)

    def plain(self, name: str, reason: str) -> Leaves:
        scheme, how = self._plan[name], "plain rounding"
        if scheme.inputs == "static" and scheme.codes == NVFP4:  # which has no dynamic form
            scheme, how = replace(scheme, inputs=None), f"{how} and float inputs"
        elif scheme.inputs == "static":  # a fixed scale of 0 would erase every input
            scheme, how = replace(scheme, inputs="token"), f"{how} and a dynamic input scale"
        self._report.fall_back(_label(name), f"{how}, as {reason}")
        return materialized(rounded_node(self._found.float_leaves(name), scheme))

    def _watch(self, names: Sequence[str], see: Callable[[int, str, Tensor], None]) -> None:
        """Runs the examples. `see` gets the example's number, a layer's name and its input."""
        number = 0

        def hook(name: str) -> Callable[..., None]:
            return lambda _, args, kwargs: see(number, name, *args, *kwargs.values())

        handles = [
            self._layers[name].register_forward_pre_hook(hook(name), with_kwargs=True)
            for name in names
        ]
        for example in self._examples:
            with suppress(_SeenEnough):
                example.run(self._model)
            number += 1
        for handle in handles:
            handle.remove()


class _Numbering:
    """Tells tensors apart without keeping them alive. One that was written to is a new one."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], tuple[weakref.ref[Tensor], int]] = {}
        self._numbers = itertools.count()

    def of(self, x: Tensor) -> int:
        key = id(x), 0 if x.is_inference() else x._version
        if key not in self._known or self._known[key][0]() is not x:
            self._known[key] = weakref.ref(x), next(self._numbers)
        return self._known[key][1]


def _within_budget(inputs: Sequence[_Input]) -> list[list[_Input]]:
    groups: list[list[_Input]] = []
    room = 0
    for shared in inputs:
        size = Statistics.bytes_for(shared.width, gram=shared.needs_gram)
        if size > room:
            groups.append([])
            room = _BUDGET_BYTES
        groups[-1].append(shared)
        room -= size
    return groups


def _factors(weights: Sequence[Tensor], statistics: Statistics, scheme: Scheme) -> Tensor | None:
    """None where they would cost a multiplication and change nothing."""
    if scheme.balancing is None:
        return None
    factors = find_factors(weights, statistics, scheme, torch.arange(len(statistics.amax)))
    return None if (factors == 1).all() else factors


def _label(name: str) -> str:
    return name or "the layer"
