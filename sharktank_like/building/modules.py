"""`build_module`, and the same steps for a Hugging Face model that is not one of our decoders."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sharktank_like.building.finishing import compile_step, finish
from sharktank_like.building.module_sources import (
    ModuleSource,
    find_module,
    prepare_hub_module,
    prepare_module,
)
from sharktank_like.building.steps import Steps
from sharktank_like.bundle.example import read_example
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import EXAMPLE, MANIFEST, Bundle
from sharktank_like.bundle.manifest import FORWARD
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.publishing import require_room, staged
from sharktank_like.bundle.quantize_options import ModuleQuantizeOptions, QuantizeOptions
from sharktank_like.export.graphs.interface import (
    describe_interface,
    dynamic_shapes_of,
    example_of,
)
from sharktank_like.export.graphs.modules import (
    Example,
    ModuleGraph,
    graph_of_module,
    require_callable,
)
from sharktank_like.export.targets import choose_target
from sharktank_like.export.torch_module import export_module
from sharktank_like.runtime.devices import Placement
from sharktank_like.support import irpa, records
from sharktank_like.support.arguments import as_path, as_texts, require_type, take_options
from sharktank_like.support.errors import ArgumentError
from sharktank_like.support.files import PathLike
from sharktank_like.support.outputs import write_json
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.planes import Plane
from sharktank_like.validation.modules import validate_module
from sharktank_like.validation.report import Report
from sharktank_like.validation.self_check import SelfCheck


def build_module(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    output: PathLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    calibration: Any = None,
    tensor_parallel_plan: Mapping[str, Any] | None = None,
    compiler_flags: Sequence[str] = (),
    **flags: Any,
) -> Report:
    """Quantizes, exports, compiles and validates `model(*args, **kwargs)`, which stays as it is.

    `dynamic_shapes` is as for `torch.export.export`, and the other keywords as for `build`.
    """
    require_type(model, torch.nn.Module, "model", "a torch.nn.Module")
    if not isinstance(args, tuple):
        raise ArgumentError(f"args should be a tuple, such as (x,), not a {type(args).__name__}")
    require_type(kwargs, Mapping | None, "kwargs", "a dict")
    quantization, options, placement = take_options(
        flags, ModuleQuantizeOptions, ExportOptions, Placement
    )
    own = ModuleOptions(None, tensor_parallel_plan)  # type: ignore[arg-type]
    own.require_fit(options, takes_text=False)
    output, compiler_flags = (
        as_path(output, "the output"),
        as_texts(compiler_flags, "compiler_flags"),
    )
    example = Example(args, dict(kwargs or {}))
    require_callable(model, example)
    with staged(output) as folder:
        source = prepare_module(model, example, dynamic_shapes, quantization, calibration, folder)
        return _build(source, own, options, placement, compiler_flags, folder, output)


def build_hub_module(
    name: PathLike,
    adapters: Sequence[PathLike],
    output: Path,
    quantization: QuantizeOptions,
    own: ModuleOptions,
    options: ExportOptions,
    placement: Placement,
    compiler_flags: Sequence[str],
) -> Report:
    own.require_fit(options, takes_text=True)
    with staged(output) as folder:
        source = prepare_hub_module(name, adapters, own, options.max_seq_len, quantization, folder)
        return _build(source, own, options, placement, compiler_flags, folder, output)


def export_hub_module(
    name: PathLike,
    adapters: Sequence[PathLike],
    output: Path,
    quantization: QuantizeOptions,
    own: ModuleOptions,
    options: ExportOptions,
) -> Bundle:
    own.require_fit(options, takes_text=True)
    with staged(output) as folder:
        source = prepare_hub_module(name, adapters, own, options.max_seq_len, quantization, folder)
        return finish(Steps(folder), _export(source, own, options, folder)[0], output)


def validate_again(
    bundle: Bundle,
    model: torch.nn.Module | None,
    placement: Placement,
    adapters: Sequence[PathLike] = (),
) -> tuple[Report, SelfCheck]:
    """Traces the module anew, as export did."""
    require_type(model, torch.nn.Module | None, "model", "a torch.nn.Module")
    module, interface, manifest = (
        find_module(bundle, model, adapters),
        bundle.require_torch_module(),
        bundle.manifest,
    )
    ports = manifest.stages[0].entries[FORWARD].arguments
    tensors = [
        Plane.from_bytes(
            array.reshape(-1).view("uint8"), parse_dtype(p.dtype), array.shape, p.name
        ).load()
        for p, array in zip(ports, read_example(bundle)[0], strict=True)
    ]
    example, plan = example_of(interface, tensors), interface.tensor_parallel_plan
    shapes = dynamic_shapes_of(interface, ports, example)
    # The target `cpu` was that of the machine that exported it.
    name = manifest.target if manifest.options.target == "cpu" else manifest.options.target
    target = choose_target(
        name, "triton" if manifest.triton_kernels else manifest.gpu_driver and "portable"
    )
    traced = graph_of_module(module, example, shapes, target, manifest.options, plan)
    return validate_module(bundle, module, traced, tensors, placement)


def _build(
    source: ModuleSource,
    own: ModuleOptions,
    options: ExportOptions,
    placement: Placement,
    compiler_flags: Sequence[str],
    folder: Path,
    output: Path,
) -> Report:
    steps, (bundle, traced) = Steps(folder, earlier=output), _export(source, own, options, folder)
    require_room(folder, output)
    compile_step(steps, bundle, compiler_flags)
    tensors = source.example.with_tensors(source.example.tensors).tensors
    report, self_check = validate_module(bundle, source.module, traced, tensors, placement)
    self_check.save(bundle)
    finish(steps, bundle, output, report)
    return report


def _export(
    source: ModuleSource, own: ModuleOptions, options: ExportOptions, folder: Path
) -> tuple[Bundle, ModuleGraph]:
    module, example, plan = source.module, source.example, own.tensor_parallel_plan
    target = choose_target(options.target, options.gpu_kernels)
    traced = graph_of_module(module, example, source.dynamic_shapes, target, options, plan)
    interface, ports = describe_interface(module, example, traced.captured)
    interface = replace(
        interface, source=source.hub_source, submodule=own.submodule, tensor_parallel_plan=plan
    )
    manifest = export_module(traced, interface, ports, source.origin, options, target, folder)
    signature, results = manifest.stages[0].entries[FORWARD], example.results_of(module)
    named = zip(
        (*signature.arguments, *signature.results), (*example.tensors, *results), strict=True
    )
    entries = [Plane.of(x.detach().cpu()).to_entry(port.name) for port, x in named]
    irpa.write(folder / EXAMPLE, entries, "Writing the example")
    manifest = replace(manifest, model_name=source.name, scheme=source.scheme)
    write_json(folder / MANIFEST, records.to_json(manifest))
    return Bundle(folder), traced
