"""`export` and `build`: the steps from a source to a bundle."""

import platform
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sharktank_like import ops
from sharktank_like.building.finishing import compile_step, finish
from sharktank_like.building.origin import prepare, prepare_shapes, split_inputs
from sharktank_like.building.quality import QualityGate, QualityOptions
from sharktank_like.building.steps import Steps
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import STEPS, Bundle
from sharktank_like.bundle.manifest import Origin
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.publishing import require_room, staged
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.hf.modules import is_torch_module
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.export.exporter import export_model
from sharktank_like.export.targets import choose_target, resolve_target
from sharktank_like.models.decoder import Model
from sharktank_like.ops.kernels import triton
from sharktank_like.ops.registry import Target
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import Prompt
from sharktank_like.support import records
from sharktank_like.support.arguments import Lora, as_path, as_texts, take_options
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import logger
from sharktank_like.types.dataset import Dataset
from sharktank_like.validation.bundles import validate_and_record
from sharktank_like.validation.report import Report
from sharktank_like.validation.scenario import choose_prompt

CPU_BATCH_SIZES, GPU_BATCH_SIZES = (1, 4, 8), (1, 16)
"""For decode, so that a server can batch. On a GPU, 16 rows fill one matrix tile."""


def build(
    source: Source,
    output: PathLike,
    *,
    lora: Lora = None,
    prompt: Prompt | None = None,
    compiler_flags: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Quantizes, exports, compiles and validates. The keywords are the command's flags.

    Steps that would give what is in `output` already are skipped.
    A bundle that fails validation, or is past `max_kl`, raises `ValidationError`, and does not
    replace `output`.
    """
    quantization, quality, own, export, placement = take_options(
        options, QuantizeOptions, QualityOptions, ModuleOptions, ExportOptions, Placement
    )
    output, flags = as_path(output, "the output"), as_texts(compiler_flags, "compiler_flags")
    source, adapters = split_inputs(source, lora, output)
    if not isinstance(source, Dataset) and is_torch_module(source):
        from sharktank_like.building.modules import build_hub_module  # slow to import

        if prompt is not None:
            raise InputError("a prompt is for our own decoders; this model gets its own example")
        if quality.is_asked_for:
            raise InputError("--max-kl and --quality-text are for our own decoders")
        return build_hub_module(
            source, adapters, output, quantization, own, export, placement, flags
        )
    own.refuse_for_decoder()
    if "bs_decode" not in options and not export.skip_decode:
        is_gpu = resolve_target(export.target).backend != "cpu"
        export = replace(export, bs_decode=GPU_BATCH_SIZES if is_gpu else CPU_BATCH_SIZES)

    with ExitStack() as job, staged(output) as folder:
        steps = Steps(folder, earlier=output)
        dataset = load(source, lora=adapters)
        gate = QualityGate.of(dataset, quantization, quality)
        model, origin, recipe = prepare(source, dataset, quantization, steps, job, adapters)
        bundle = _export(steps, model, origin, export)
        require_room(folder, output)
        tokens = choose_prompt(bundle, prompt)
        compile_step(steps, bundle, flags)
        report = replace(_validate(steps, bundle, model, tokens, placement), recipe=recipe)
        if gate is not None and report.passed:
            report = replace(report, quality=gate.measure(steps, bundle, model, placement))
        finish(steps, bundle, output, report)
    return report


def export(
    source: Source,
    output: PathLike,
    quantization: QuantizeOptions,
    options: ExportOptions,
    *,
    lora: Lora = None,
    shapes_only: bool = False,
) -> Bundle:
    output = as_path(output, "the output")
    source, adapters = split_inputs(source, lora, output)
    with ExitStack() as job, staged(output) as folder:
        steps = Steps(folder)
        if shapes_only:
            model, origin = prepare_shapes(source, quantization, adapters)
        else:
            dataset = load(source, lora=adapters)
            model, origin, recipe = prepare(source, dataset, quantization, steps, job, adapters)
            if recipe is not None:
                logger.info("%s", recipe)
        return finish(steps, _export(steps, model, origin, options), output)


def _export(steps: Steps, model: Model, origin: Origin, options: ExportOptions) -> Bundle:
    def work() -> None:
        export_model(model, origin, options, target, steps.folder)

    target = choose_target(options.target, options.gpu_kernels)
    triton_version = target.backend == "triton" and triton.installed_version()
    inputs: tuple[Any, ...] = (
        origin,
        model.name,
        options,
        target.flags,
        _kernels(target),
        triton_version,
    )
    layers = [x for b in model.decoder.blocks for x in (b, b.attention, b.feed_forward, b.norm)]
    if any(map(records.is_extended, layers)):  # their code may have changed since the last time
        inputs += (uuid.uuid4(),)
    steps.run("Exporting", inputs, work)
    return Bundle(steps.folder)


def _validate(
    steps: Steps, bundle: Bundle, model: Model, tokens: list[int], placement: Placement
) -> Report:
    def work() -> dict[str, Any]:
        report, self_check = validate_and_record(bundle, model, tokens, placement)
        self_check.save(bundle)
        return records.to_json(report)

    machine = platform.node(), placement, placement.obstacle(bundle.manifest)
    inputs = steps.key_of("Exporting"), bundle.manifest.compilation, tokens, machine
    return records.from_json(Report, steps.run("Validating", inputs, work), STEPS)


def _kernels(target: Target) -> list[tuple[str, str, int]]:
    """A user may have registered others."""
    registered = (getattr(getattr(ops, name), "kernels", ()) for name in ops.__all__)
    own = (k for kernels in registered for k in kernels if k.backend in target.backends)
    return sorted((k.backend, k.name, k.priority) for k in own)
