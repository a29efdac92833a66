"""Validates a bundle against the dataset that it was made from."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sharktank_like import ops
from sharktank_like.export import bundle as files
from sharktank_like.export.compiler import compile_file
from sharktank_like.export.targets import resolve_target
from sharktank_like.models.decoder import Model
from sharktank_like.runtime.calls import Call
from sharktank_like.runtime.compiled import CompiledEngine, limits_of
from sharktank_like.runtime.devices import Placement, why_not_here
from sharktank_like.runtime.eager import batch_of
from sharktank_like.runtime.validation.local import LocalComparison
from sharktank_like.runtime.validation.replay import EagerLogits, replay
from sharktank_like.runtime.validation.report import END_TO_END, Check, Findings, Report
from sharktank_like.runtime.validation.run_module import ModuleRunner, Observation
from sharktank_like.runtime.validation.scenario import Scenario, plan
from sharktank_like.runtime.validation.tolerances import F32_TOLERANCE, NOISE_MARGIN, worst_error
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import parse_dtype


@dataclass(frozen=True)
class _Outcome:
    """One call, made three ways. Results are the logits, or the top values and their indices."""

    call: Call
    probe: Observation
    shipped: list[torch.Tensor]
    in_process: list[torch.Tensor]
    """From the shipped entries on one cache that they update themselves, which
    `iree-run-module` cannot show."""


def validate_bundle(
    bundle: files.Bundle, reference: Model, prompt: Sequence[int], placement: Placement
) -> Report:
    bundle.require_runnable()
    _require_same_shape(bundle, reference)
    scenario, findings = plan(limits_of(bundle.manifest), prompt), Findings()
    with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
        vmfb, caveats = _module_for_this_machine(bundle, Path(scratch))
        runner = ModuleRunner(vmfb, bundle.folder / files.PARAMETERS, placement, Path(scratch))
        outcomes = list(_run_compiled(bundle, runner, scenario))
        comparisons = [
            LocalComparison(findings, each.probe, each.call.entry, batch_of(each.call))
            for each in outcomes
        ]
        eager = replay(reference, bundle.manifest.options, scenario, comparisons)
        for outcome, comparison in zip(outcomes, comparisons, strict=True):
            _compare_with_probe(outcome, comparison)
        _compare_with_eager(outcomes, comparisons, eager)
    return findings.report(*caveats)


def _require_same_shape(bundle: files.Bundle, reference: Model) -> None:
    manifest, decoder = bundle.manifest, reference.decoder
    geometry = decoder.page_geometry(manifest.options.block_seq_stride)
    if (decoder.vocabulary_size, geometry.page_elements) != (
        manifest.vocabulary_size,
        manifest.page_elements,
    ):
        raise InputError("the reference is another model: its vocabulary, blocks or heads differ")


def _module_for_this_machine(bundle: files.Bundle, scratch: Path) -> tuple[Path, list[str]]:
    reason = why_not_here(bundle)
    if reason is None:
        return bundle.folder / files.VMFB, []
    compile_file(bundle.folder / files.MLIR, scratch / files.VMFB, resolve_target("cpu").flags)
    caveat = (
        f"The bundle's own module was NOT tested: {reason}. Its MLIR ran, compiled for this CPU."
    )
    return scratch / files.VMFB, [caveat]


def _run_compiled(
    bundle: files.Bundle, runner: ModuleRunner, scenario: Scenario
) -> Iterator[_Outcome]:
    manifest, probes = bundle.manifest, bundle.probes()
    engine = CompiledEngine(bundle, runner.placement, runner.vmfb)
    own_cache = engine.new_cache(scenario.page_count)
    # NaN shows any read of a slot that was not written, and any write that should not happen.
    shape = (scenario.page_count, manifest.page_elements)
    cache = torch.full(shape, math.nan, dtype=parse_dtype(manifest.options.kv_cache_dtype))
    for call in track(scenario.calls, "Running iree-run-module"):
        arguments = {"tokens": torch.from_numpy(call.tokens), "cache": cache}
        arguments |= batch_of(call)._asdict()
        probe = probes[f"probe_{call.entry}"]
        observed = runner.run(f"probe_{call.entry}", probe.signature, arguments)
        shipped = runner.run(call.entry, manifest.entries[call.entry], arguments)
        in_process = [torch.from_numpy(r) for r in engine.run(call, own_cache) if r is not None]
        yield _Outcome(
            call, Observation(probe, observed), [r.load() for r in shipped.values()], in_process
        )
        cache = observed["cache"].load()


def _compare_with_probe(outcome: _Outcome, comparison: LocalComparison) -> None:
    """Carries the local checks over from the probe to the entry that ships."""
    logits = outcome.probe.tap("output")
    assert logits is not None
    for name, results in (
        ("as probed", outcome.shipped),
        ("with its own cache", outcome.in_process),
    ):
        expected = logits if len(results) == 1 else ops.top_k(logits, results[0].shape[-1])[0]
        comparison.check(END_TO_END, f"logits {name}", results[0], expected)
        if len(results) > 1:
            comparison.check(END_TO_END, f"logits {name}", _pick(logits, results), expected)


def _compare_with_eager(
    outcomes: Sequence[_Outcome], comparisons: Sequence[LocalComparison], eager: EagerLogits
) -> None:
    """Against the model's noise floor: how far rounding alone moves its logits."""
    masks = [batch_of(o.call).live(o.shipped[0].shape[1]) for o in outcomes]
    pairs = zip(eager.as_compiled, eager.unrounded, masks, strict=True)
    floor = max(worst_error(rounded[live], unrounded[live]) for rounded, unrounded, live in pairs)
    tolerance = F32_TOLERANCE + (NOISE_MARGIN * floor if math.isfinite(floor) else 0)
    for outcome, comparison, logits, live in zip(
        outcomes, comparisons, eager.as_compiled, masks, strict=True
    ):
        error = worst_error(outcome.shipped[0][live], _pick(logits, outcome.shipped)[live])
        comparison.findings.add(
            Check(END_TO_END, "logits against eager", comparison.entry, error, tolerance)
        )


def _pick(logits: torch.Tensor, results: Sequence[torch.Tensor]) -> torch.Tensor:
    """The logits that correspond to an entry's results."""
    if len(results) == 1:
        return logits
    return logits.gather(-1, results[1].clamp(0, logits.shape[-1] - 1))
