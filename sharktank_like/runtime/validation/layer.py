"""`validate_layer`: exports, compiles and checks one layer by itself."""

import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sharktank_like.export.compiler import compile_file
from sharktank_like.export.entries import Entry
from sharktank_like.export.manifest import Port
from sharktank_like.export.module import Module
from sharktank_like.export.options import ExportOptions
from sharktank_like.export.paged_llm import batch_from
from sharktank_like.export.targets import resolve_target
from sharktank_like.models.nodes import checked, notice_idle_quantizers
from sharktank_like.models.step import Step, Tap
from sharktank_like.ops.paging import Batch, LayerCache, PageGeometry
from sharktank_like.runtime.calls import allocate_pages
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.validation.local import LocalComparison
from sharktank_like.runtime.validation.report import Findings, Report
from sharktank_like.runtime.validation.run_module import ModuleRunner, Observation
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike, replacing
from sharktank_like.support.flags import float_type_name
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.theta import Theta

Layer = Callable[[torch.Tensor, Theta, Step], torch.Tensor]

_ENTRY, _RESULT = "layer", "result"


def validate_layer(
    layer: Layer, theta: Theta, x: torch.Tensor, *, output: PathLike | None = None
) -> Report:
    """Compares `layer(x, theta, step)`, compiled for this CPU, with eager torch.

    `output` is a folder that gets `layer.mlir`, `layer.irpa` and `layer.vmfb`.
    """
    float_type_name("activation_dtype", x.dtype)
    if hasattr(layer, "nodes"):
        nodes = layer.nodes(x.shape[-1])
        theta = checked(theta, nodes)
        notice_idle_quantizers(theta, nodes)
    stride = ExportOptions().block_seq_stride
    geometry = layer.page_geometry(1, stride) if hasattr(layer, "page_geometry") else None
    arguments = {"x": x} if geometry is None else {"x": x, **_empty_sequences(x, geometry)}

    with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
        observation = run_layer(
            layer, theta, arguments, geometry, Path(output or scratch), Path(scratch)
        )
        findings = Findings()
        step = _step(arguments, geometry)
        comparison = LocalComparison(findings, observation, _ENTRY, step.batch)
        tap = comparison.tap(_ENTRY)
        with torch.no_grad():
            tap(_RESULT, layer(x, theta, replace(step, tap=tap)))
        if step.cache is not None:
            comparison.check_cache(_ENTRY, 0, step.cache)
    return findings.report()


def run_layer(
    layer: Layer,
    theta: Theta,
    arguments: dict[str, torch.Tensor],
    geometry: PageGeometry | None,
    folder: Path,
    scratch: Path,
) -> Observation:
    def body(theta: Theta, tap: Tap, given: dict[str, Any]) -> list[Any]:
        return [tap(_RESULT, layer(given["x"], theta, replace(_step(given, geometry), tap=tap)))]

    target = resolve_target("cpu")
    module = Module(target, theta)
    entry = Entry(_ENTRY, module.library)
    inputs = {
        name: entry.argument(
            Port(name, dtype_name(t.dtype), tuple(t.shape)), in_place=name == "cache"
        )
        for name, t in arguments.items()
    }
    outputs = module.call(entry, "body", None, body, inputs)
    results = {_RESULT: entry.compact(outputs.results[0])}
    if geometry is not None:
        results["cache"] = inputs["cache"].buffer
    module.add_probe(entry, results, outputs.taps)

    mlir, parameters, vmfb = (folder / f"layer.{suffix}" for suffix in ("mlir", "irpa", "vmfb"))
    with replacing(mlir) as temporary:
        module.write(temporary, parameters)
    compile_file(mlir, vmfb, target.flags)
    probe = module.probes[_ENTRY]
    runner = ModuleRunner(vmfb, parameters, Placement(), scratch)
    return Observation(probe, runner.run(_ENTRY, probe.signature, arguments))


def _empty_sequences(x: torch.Tensor, geometry: PageGeometry) -> dict[str, torch.Tensor]:
    if x.dim() != 3:
        raise InputError(f"attention takes [sequences, tokens, width], not {list(x.shape)}")
    count, length, _ = x.shape
    pages, page_count = allocate_pages([length] * count, geometry.stride)
    batch = Batch(torch.full([count], 0), torch.full([count], length), torch.tensor(pages))
    cache = torch.full((page_count, geometry.page_elements), math.nan, dtype=x.dtype)
    return {**batch._asdict(), "cache": cache}


def _step(arguments: dict[str, Any], geometry: PageGeometry | None) -> Step:
    if geometry is None:
        return Step()
    return Step(batch_from(arguments), LayerCache(arguments["cache"], geometry, 0))
