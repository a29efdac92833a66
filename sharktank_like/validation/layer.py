"""`validate_layer`: exports, compiles and checks one layer by itself."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import CachePiece, Extent, Port
from sharktank_like.export.compiler import compile_file
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.module import ModuleBuilder, Tapped, kernel_sources, report_kernels
from sharktank_like.export.paged_llm import batch_from
from sharktank_like.export.targets import choose_target, resolve_target
from sharktank_like.models.cache import cache_code_type
from sharktank_like.models.nodes import checked, notice_idle_quantizers
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch, Geometry, PageGeometry
from sharktank_like.runtime.calls import allocate_pages
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.session import Program, load_archive
from sharktank_like.support.arguments import as_path, require_type
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import PathLike
from sharktank_like.support.flags import float_type_name
from sharktank_like.support.outputs import replacing
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.theta import Theta
from sharktank_like.validation.local import LocalComparison
from sharktank_like.validation.observation import Observation
from sharktank_like.validation.report import Findings, Report
from sharktank_like.validation.run_module import ModuleRunner, ProgramRunner
from sharktank_like.validation.stand_ins import ON_A_STAND_IN, StandIn
from sharktank_like.validation.tolerances import unwritten_cache

Layer = Callable[[torch.Tensor, Theta, Step], torch.Tensor]

_ENTRY, _RESULT, _SCOPE = "layer", "result", "model"


def validate_layer(
    layer: Layer,
    theta: Theta,
    x: torch.Tensor,
    *,
    target: str = "cpu",
    output: PathLike | None = None,
    gpu_kernels: str | None = None,
) -> Report:
    """Compares `layer(x, theta, step)`, compiled for this CPU, with eager torch.

    With another `target`, that target's kernels run on this CPU. `output` is a folder that gets
    `layer.mlir`, `layer.irpa`, and `layer.vmfb` for the target.
    """
    require_type(layer, Callable, "layer", "a layer or a function")
    require_type(theta, Theta, "theta", "a Theta")
    require_type(x, torch.Tensor, "x", "a torch tensor")
    if x.numel() == 0 or x.dim() == 0:
        raise InputError(f"x has the shape {list(x.shape)}, so there is nothing to compute")
    float_type_name("activation_dtype", x.dtype)
    ExportOptions(target, gpu_kernels=gpu_kernels)  # checks both
    output = None if output is None else as_path(output, "output")
    if hasattr(layer, "nodes"):
        nodes = layer.nodes(x.shape[-1])
        theta = checked(theta, nodes)
        notice_idle_quantizers(theta, nodes)
    is_gpu = resolve_target(target).backend != "cpu"
    stride = ExportOptions().block_seq_stride
    geometry = layer.page_geometry(1, stride) if hasattr(layer, "page_geometry") else None
    arguments = (
        {"x": x}
        if geometry is None
        else {"x": x, **_empty_sequences(x, geometry, cache_code_type([theta]) or x.dtype)}
    )

    with tempfile.TemporaryDirectory(prefix="sharktank-like-") as scratch:
        folders = Path(output or scratch), Path(scratch)
        observation, stand_in = _run(
            layer, theta, arguments, geometry, *folders, target, gpu_kernels
        )
        findings = Findings()
        findings.add_strays(stand_in.take_strays(), _ENTRY)
        step = _step(arguments, geometry)
        comparison = LocalComparison(
            findings, observation, _ENTRY, step.batch, x.dtype if is_gpu else torch.float32
        )
        tap = comparison.tap(_ENTRY)
        with torch.no_grad():
            tap(_RESULT, layer(x, theta, replace(step, tap=tap)))
        if step.cache is not None:
            comparison.check_cache(_ENTRY, 0, step.cache)
    if target == "cpu":
        return findings.report()
    return replace(findings.report(stand_in.caveat(f"it is {target}")), meaning=ON_A_STAND_IN)


def run_layer(
    layer: Layer,
    theta: Theta,
    arguments: dict[str, torch.Tensor],
    geometry: Geometry | None,
    folder: Path,
    scratch: Path,
    target: str = "cpu",
    gpu_kernels: str | None = None,
) -> Observation:
    """The compiled half of `validate_layer`, on any arguments."""
    observation, stand_in = _run(
        layer, theta, arguments, geometry, folder, scratch, target, gpu_kernels
    )
    raise_problems("a kernel strays", stand_in.take_strays())
    return observation


def _run(
    layer: Layer,
    theta: Theta,
    arguments: dict[str, torch.Tensor],
    geometry: Geometry | None,
    folder: Path,
    scratch: Path,
    target: str,
    gpu_kernels: str | None,
) -> tuple[Observation, StandIn]:
    def body(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Any]:
        step = replace(_step(given, geometry), tap=step.tap)
        return [step.tap(_RESULT, layer(given["x"], theta, step))]

    chosen = choose_target(target, gpu_kernels)
    module = ModuleBuilder(chosen, [theta], [_SCOPE], ExportOptions().block_seq_stride)
    entry = EntryPoint(_ENTRY, module.library, is_probe=True)
    inputs = {
        name: entry.argument(
            Port(name, dtype_name(t.dtype), tuple(t.shape)), in_place=name == "cache"
        )
        for name, t in arguments.items()
    }
    (outputs,) = module.call(entry, "body", None, body, [inputs])
    results, caches = {_RESULT: entry.compact(outputs.results[0]).buffer}, []
    if geometry is not None:
        results["cache"] = inputs["cache"].buffer
        caches.append(CachePiece("cache", Extent(0, 1), Extent(0, geometry.kv_head_count)))
    module.add_probe(entry, results, [Tapped(*item) for item in outputs.taps.items()])
    report_kernels([module])

    mlir, parameters, vmfb = (folder / f"layer.{suffix}" for suffix in ("mlir", "irpa", "vmfb"))
    module.write_mlir(mlir, for_stand_ins=folder == scratch)
    module.write_parameters(0, parameters)
    if folder != scratch or target == "cpu":
        with replacing(vmfb) as temporary:
            compile_file(mlir, temporary, chosen.flags)
    stand_in = StandIn(kernel_sources([module]))
    if target != "cpu":
        vmfb = scratch / "stand-in.vmfb"
        stand_in.compile(mlir, vmfb)
    probe, observation = module.probes[_ENTRY], Observation()
    devices = stand_in.placement(Placement()).on_cpu(1)
    runner = (
        ProgramRunner(Program(vmfb, {_SCOPE: load_archive(parameters)}, devices), {}, scratch)
        if stand_in.interprets
        else ModuleRunner(vmfb, {_SCOPE: parameters}, devices, scratch)
    )
    with stand_in.serving():
        observation.add(probe, runner.run(_ENTRY, probe.signature, arguments), caches)
    return observation, stand_in


def _empty_sequences(
    x: torch.Tensor, geometry: Geometry, cache_dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    if x.dim() != 3:
        raise InputError(f"attention takes [sequences, tokens, width], not {list(x.shape)}")
    count, length, _ = x.shape
    if isinstance(geometry, PageGeometry):
        pages, page_count = allocate_pages([length] * count, geometry.stride)
    else:
        (pages, page_count), cache_dtype = allocate_pages([1] * count, 1), torch.float32
    batch = Batch(torch.full([count], 0), torch.full([count], length), torch.tensor(pages))
    cache = unwritten_cache((page_count, geometry.page_elements), cache_dtype)
    return {**batch._asdict(), "cache": cache}


def _step(arguments: dict[str, Any], geometry: Geometry | None) -> Step:
    if geometry is None:
        return Step()
    return Step(batch_from(arguments), geometry.layer_in(arguments["cache"], 0))
