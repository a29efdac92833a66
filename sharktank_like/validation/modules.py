"""Validates the bundle of a torch module against that module, run eagerly."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import FORWARD
from sharktank_like.bundle.structure import labels_in
from sharktank_like.export.graphs.evaluating import evaluate
from sharktank_like.export.graphs.interface import example_of
from sharktank_like.export.graphs.modules import ModuleGraph
from sharktank_like.export.graphs.nodes import is_ours
from sharktank_like.runtime.devices import Placement
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.validation.module_cases import Case, choose_cases, count_activations
from sharktank_like.validation.module_errors import CONCLUSIVE_BELOW
from sharktank_like.validation.module_tracing import check_tracing, error_of, is_16_bits
from sharktank_like.validation.observation import Observation
from sharktank_like.validation.report import (
    END_TO_END,
    F32_TOLERANCE,
    OUTPUT_AGAINST_EAGER,
    SUBMODULES,
    Check,
    Findings,
    Report,
)
from sharktank_like.validation.runners import Runners
from sharktank_like.validation.self_check import SelfCheck, archive_digests
from sharktank_like.validation.stand_ins import ON_A_STAND_IN
from sharktank_like.validation.tolerances import tolerance_for

_NOISE_MARGIN = 3
"""Two runs that each round by themselves lie about 1.4 times as far apart as one from the exact."""
_MANY_ACTIVATIONS = 2**24
"""Triton's interpreter takes seconds over these, so it gets fewer calls."""
_PROBE = f"probe_{FORWARD}"


def validate_module(
    bundle: Bundle,
    module: torch.nn.Module,
    traced: ModuleGraph,
    example: list[torch.Tensor],
    placement: Placement,
) -> tuple[Report, SelfCheck]:
    """Also returns what lets the bundle check itself elsewhere."""
    bundle.require_compiled()
    interface, manifest, findings = bundle.require_torch_module(), bundle.manifest, Findings()
    signature = manifest.stages[0].entries[FORWARD]
    probe = bundle.probes()[manifest.stages[0].mlir][_PROBE]
    if not probe.taps.keys() <= {node.meta.get("tap") for node in traced.graph.nodes}:
        raise InputError("the reference is another model: it does not take the bundle's steps")
    labels, limits = labels_in(interface.result, "output"), dict[str, float]()
    noises = [0.0] * len(signature.results)
    cases = choose_cases(interface, signature.arguments, traced.captured, example)
    with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
        runners = Runners(bundle, placement, Path(scratch))
        runner = runners.of_stage(0)
        is_brief = runners.stand_in.interprets
        is_brief &= count_activations(traced.graph, cases[0]) > _MANY_ACTIVATIONS
        cases = cases[::2] if is_brief and len(cases) > 2 else cases  # the example and the smallest
        for case in track(cases, "Comparing with eager torch"):
            call = example_of(interface, case.tensors)
            try:
                expected = call.results_of(module)
            except Exception as failure:
                raise InputError(
                    f"dynamic_shapes allows {case.name}, but the module itself fails on it "
                    f"({type(failure).__name__}: {failure}); give that Dim a min and a max"
                ) from failure
            exact = check_tracing(findings, module, call, traced.captured.graph, case.name)
            arguments = dict(zip((p.name for p in signature.arguments), case.tensors, strict=True))
            observation, shipped = Observation(), None
            with runners.stand_in.serving():
                observation.add(probe, runner.run(_PROBE, probe.signature, arguments), [])
                if not is_brief or case is cases[-1]:
                    shipped = list(runner.run(FORWARD, signature, arguments).values())
            findings.add_strays(runners.stand_in.take_strays(), case.name)
            probed = _compare_steps(findings, traced, case, observation, bool(manifest.gpu_driver))
            # A small case has too few numbers to tell its own noise.
            noises = list(map(max, noises, _noises(traced, case, expected, exact)))
            for number, port in enumerate(signature.results):
                got, label = probed[number], labels[number]
                if shipped is not None:
                    got, result = shipped[number].load(), f"{label} as probed"
                    error, tolerance = _step_error(got, probed[number]), tolerance_for(got.dtype)
                    findings.add(Check(END_TO_END, result, case.name, error, tolerance))
                limit = _limit(got.dtype, noises[number], max(noises))
                limits.setdefault(port.name, limit)
                error, is_tight = _step_error(got, expected[number]), limit < CONCLUSIVE_BELOW
                result = f"{label} {OUTPUT_AGAINST_EAGER}"
                findings.add(Check(END_TO_END, result, case.name, error, limit, is_tight))
    sizes = f"It was called as {', '.join(case.name for case in cases)}."
    report = findings.report(*[sizes] * bool(interface.sizes), *runners.caveats)
    if placement.obstacle(manifest):
        report = replace(report, meaning=ON_A_STAND_IN)
    assert manifest.compilation is not None
    digests = manifest.compilation.digests, archive_digests(bundle)
    return report, SelfCheck(report.passed, str(report), *digests, 0, (), limits)


def _compare_steps(
    findings: Findings, traced: ModuleGraph, case: Case, observation: Observation, is_gpu: bool
) -> list[torch.Tensor]:
    """Eager takes each step from the compiled code's own input. Returns the module's results."""
    roundings: dict[Node, int] = {}
    """Since the last tap. IREE may keep more bits than torch between the ops that it fuses."""

    def compare(node: Node, eager: Any) -> Any:
        earlier = max((roundings.get(source, 0) for source in node.all_input_nodes), default=0)
        roundings[node] = earlier + is_16_bits(node)
        if not observation.pieces(name := node.meta.get("tap", "")):
            return eager
        compiled, tolerance = observation.tap(name), tolerance_for(eager.dtype)
        if is_gpu and is_ours(node):
            tolerance = max(tolerance, tolerance_for(parse_dtype(traced.operand_dtype)))
        if roundings[node] and eager.is_floating_point():
            tolerance = max(tolerance, roundings[node] ** 0.5 * _coarsest_tolerance(traced))
        submodule, _, op = name.rpartition(":")
        result, error = f"{submodule} {op}".strip(), _step_error(compiled, eager)
        findings.add(Check(SUBMODULES, result, case.name, error, tolerance, submodule=submodule))
        roundings[node] = 0
        return compiled.reshape(eager.shape) if compiled.numel() == eager.numel() else eager

    return evaluate(traced.graph, case.tensors, compare)


def _coarsest_tolerance(traced: ModuleGraph) -> float:
    return max(tolerance_for(dtype) for dtype in traced.dtypes)


def _step_error(compiled: torch.Tensor, eager: torch.Tensor) -> float:
    """A raw file does not tell all its sizes, so only their product is compared."""
    return error_of(
        compiled.reshape(eager.shape) if compiled.numel() == eager.numel() else compiled, eager
    )


def _noises(
    traced: ModuleGraph, case: Case, expected: list[torch.Tensor], exact: list[torch.Tensor]
) -> list[float]:
    """For each result, how far rounding alone moves it: the module's own, and what export adds."""
    rounded = evaluate(traced.graph, case.tensors)
    runs = zip(expected, rounded, exact, strict=True)
    return [max(error_of(own, y), error_of(added, y)) for own, added, y in runs]


def _limit(dtype: torch.dtype, noise: float, largest_noise: float) -> float:
    if dtype.is_floating_point:
        return max(tolerance_for(dtype), _NOISE_MARGIN * noise)
    # A choice between near ties may go either way; its own step was checked.
    return 1.0 if largest_noise > F32_TOLERANCE else F32_TOLERANCE
