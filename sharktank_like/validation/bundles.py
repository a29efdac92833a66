"""Validates a bundle against the dataset that it was made from."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from sharktank_like import ops
from sharktank_like.bundle import folder as files
from sharktank_like.bundle.manifest import DeviceCache, Manifest
from sharktank_like.bundle.pools import CACHE
from sharktank_like.export.exporter import as_exported
from sharktank_like.export.input_rounding import with_rounded_inputs
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.runtime.compiled import limits_of
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.eager import batch_of
from sharktank_like.support.errors import InputError
from sharktank_like.support.flags import FLOAT_TYPES
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.validation.end_to_end import EndToEnd
from sharktank_like.validation.local import LocalComparison
from sharktank_like.validation.outcomes import Outcome, run_compiled
from sharktank_like.validation.replay import replay
from sharktank_like.validation.report import END_TO_END, Findings, Report
from sharktank_like.validation.scenario import plan
from sharktank_like.validation.self_check import SelfCheck, archive_digests
from sharktank_like.validation.stand_ins import ON_A_STAND_IN


def validate_bundle(
    bundle: files.Bundle, reference: Model, prompt: Sequence[int], placement: Placement
) -> Report:
    return validate_and_record(bundle, reference, prompt, placement)[0]


def validate_and_record(
    bundle: files.Bundle, reference: Model, prompt: Sequence[int], placement: Placement
) -> tuple[Report, SelfCheck]:
    """Also returns what lets the bundle check itself elsewhere."""
    bundle.require_compiled()
    _require_same_shape(bundle, reference)
    if reference.decoder.context_length >= (bundle.manifest.options.max_seq_len or 0):
        reference = as_exported(reference, bundle.manifest.options)
    manifest = bundle.manifest
    rounded = manifest.rounded_inputs, manifest.bfloat16_inputs
    reference = replace(reference, theta=with_rounded_inputs(reference.theta, *rounded))
    scenario, findings = plan(limits_of(manifest), prompt), Findings()
    with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
        outcomes, caveats = run_compiled(bundle, scenario, placement, Path(scratch))
        for outcome in outcomes:
            findings.add_strays(outcome.strays, outcome.call.entry)
        operands = parse_dtype(manifest.activation_dtype if manifest.gpu_driver else "float32")
        comparisons = [
            LocalComparison(findings, each.probe, each.call.entry, batch_of(each.call), operands)
            for each in outcomes
        ]
        eager = replay(reference, manifest, scenario, comparisons)
        for outcome, comparison in zip(outcomes, comparisons, strict=True):
            _compare_with_probe(outcome, replace(comparison, operand_dtype=torch.float32))
        end_to_end = EndToEnd(outcomes, eager)
        for check in end_to_end.checks():
            findings.add(check)
    report = findings.report(*caveats)
    if placement.obstacle(manifest):
        report = replace(report, meaning=ON_A_STAND_IN)
    assert manifest.compilation is not None
    return report, SelfCheck(
        report.passed,
        str(report),
        manifest.compilation.digests,
        archive_digests(bundle),
        scenario.page_counts.get(CACHE, 1),
        end_to_end.recorded_calls(),
        end_to_end.limits_elsewhere(),
        {pool: count for pool, count in scenario.page_counts.items() if pool != CACHE},
    )


def _require_same_shape(bundle: files.Bundle, reference: Model) -> None:
    manifest, decoder = bundle.manifest, reference.decoder
    sizes = decoder.vocabulary_size, len(decoder.blocks)
    fits = sizes == (manifest.vocabulary_size, manifest.devices[-1].cache.blocks.span.stop)
    if not fits or not all(_holds(cache, decoder, manifest) for cache in _last_ranks(manifest)):
        raise InputError("the reference is another model: its vocabulary, blocks or heads differ")
    caches = manifest.kv_cache_dtype, reference.cache_dtype(None, default="float16")
    if len({name in FLOAT_TYPES for name in caches}) > 1:
        raise InputError("the reference's cache is not quantized as the bundle's is")


def _last_ranks(manifest: Manifest) -> list[DeviceCache]:
    return [cache for stage in manifest.stages for cache in stage.devices[-1].caches]


def _holds(cache: DeviceCache, decoder: Decoder, manifest: Manifest) -> bool:
    heads, layers = cache.piece.kv_heads, cache.piece.layers
    ours = decoder.blocks[layers[0]].page_geometry(1, manifest.options.block_seq_stride)
    elements = len(layers) * heads.count * sum(ours.part_sizes)
    return (ours.kv_head_count, elements) == (heads.span.stop, cache.page_elements)


def _compare_with_probe(outcome: Outcome, comparison: LocalComparison) -> None:
    """Carries the local checks over from the probe to the entry that ships."""
    logits = outcome.probe.logits()
    for name, results in (
        ("as probed", outcome.shipped),
        ("with its own cache", outcome.in_process),
    ):
        expected = logits if len(results) == 1 else ops.top_k(logits, results[0].shape[-1])[0]
        comparison.check(END_TO_END, f"logits {name}", results[0], expected)
        if len(results) > 1:
            comparison.check(END_TO_END, f"logits {name}", _pick(logits, results), expected)
    if outcome.best is not None:
        largest = outcome.shipped[0].amax(-1, keepdim=True)
        *values, indices = outcome.best
        if not values:
            comparison = replace(comparison, entry=outcome.call.pick_entry)
        for got in (*values, _pick(outcome.shipped[0], [largest, indices])):
            comparison.check(END_TO_END, "greedy token", got, largest)


def _pick(logits: torch.Tensor, results: Sequence[torch.Tensor]) -> torch.Tensor:
    """The logits that correspond to an entry's results."""
    if len(results) == 1:
        return logits
    return logits.gather(-1, results[1].clamp(0, logits.shape[-1] - 1))
