"""`export` and `build`: the steps from a source to a bundle, and the bundle's safe arrival."""

import platform
import re
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from sharktank_like import ops
from sharktank_like.checkpoints.sources import Source
from sharktank_like.export.bundle import STEPS, Bundle, digest_of, publish, staged
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.export.exporter import export_model
from sharktank_like.export.manifest import Compilation, Origin
from sharktank_like.export.options import ExportOptions
from sharktank_like.export.origin import prepare, prepare_shapes
from sharktank_like.export.steps import Steps
from sharktank_like.export.targets import choose_target
from sharktank_like.models.decoder import Model
from sharktank_like.ops import triton
from sharktank_like.ops.registry import Target
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import Prompt
from sharktank_like.runtime.validation.bundles import validate_bundle
from sharktank_like.runtime.validation.report import Report
from sharktank_like.runtime.validation.scenario import choose_prompt
from sharktank_like.support import records
from sharktank_like.support.errors import ValidationError
from sharktank_like.support.files import PathLike
from sharktank_like.support.outputs import refuse_overwriting
from sharktank_like.types.dataset import Dataset


def build(
    source: Source,
    output: PathLike,
    *,
    prompt: Prompt | None = None,
    compiler_flags: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Quantizes, exports, compiles and validates. The keywords are the command's flags.

    Steps that would give what is in `output` already are skipped.
    A bundle that fails validation raises `ValidationError`, and does not replace `output`.
    """
    quantization, export = _take(QuantizeOptions, options), _take(ExportOptions, options)
    placement = _take(Placement, options)
    for name in options:
        raise TypeError(f"build() got an unexpected keyword argument {name!r}")
    if not isinstance(source, Dataset):
        refuse_overwriting(source, output)

    with staged(output) as folder:
        steps = Steps(folder, earlier=Path(output))
        model, origin = prepare(source, quantization, steps)
        bundle = _export(steps, model, origin, export)
        tokens = choose_prompt(bundle, prompt)
        _compile(steps, bundle, compiler_flags)
        report = _validate(steps, bundle, model, tokens, placement)
        if not report.passed:
            kept = _keep_for_study(folder, Path(output).resolve())
            raise ValidationError(f"validation failed, so the bundle went to {kept}", report)
        steps.save()
        publish(folder, output)
    return report


def export(
    source: Source,
    output: PathLike,
    quantization: QuantizeOptions,
    options: ExportOptions,
    *,
    shapes_only: bool = False,
) -> Bundle:
    if not isinstance(source, Dataset):
        refuse_overwriting(source, output)
    with staged(output) as folder:
        steps = Steps(folder)
        if shapes_only:
            model, origin = prepare_shapes(source, quantization)
        else:
            model, origin = prepare(source, quantization, steps)
        _export(steps, model, origin, options)
        steps.save()
        return publish(folder, output)


def _export(steps: Steps, model: Model, origin: Origin, options: ExportOptions) -> Bundle:
    def work() -> None:
        export_model(model, origin, options, target, steps.folder)

    target = choose_target(options.target, options.gpu_kernels)
    triton_version = target.backend == "triton" and triton.installed_version()
    steps.run("Exporting", (origin, options, target.flags, _kernels(target), triton_version), work)
    return Bundle(steps.folder)


def _compile(steps: Steps, bundle: Bundle, flags: Sequence[str]) -> None:
    def work() -> dict[str, Any]:
        compile_bundle(bundle, flags)
        return records.to_json(bundle.manifest.compilation)

    sources = [digest_of(bundle.folder / stage.mlir) for stage in bundle.manifest.stages]
    uses_files = any(re.search("dump|print|file|spec|library", flag) for flag in flags)
    inputs = sources, bundle.manifest.target_flags, list(flags)
    record = steps.run("Compiling", inputs, work, always=uses_files)
    compilation = records.from_json(Compilation, record, STEPS)
    bundle.update(replace(bundle.manifest, compilation=compilation))


def _validate(
    steps: Steps, bundle: Bundle, model: Model, tokens: list[int], placement: Placement
) -> Report:
    def work() -> dict[str, Any]:
        return records.to_json(validate_bundle(bundle, model, tokens, placement))

    machine = platform.node(), placement, placement.obstacle(bundle.manifest)
    inputs = steps.key_of("Exporting"), bundle.manifest.compilation, tokens, machine
    return records.from_json(Report, steps.run("Validating", inputs, work), STEPS)


def _kernels(target: Target) -> list[tuple[str, str, int]]:
    """A user may have registered others."""
    registered = (getattr(getattr(ops, name), "kernels", ()) for name in ops.__all__)
    own = (k for kernels in registered for k in kernels if k.backend in target.backends)
    return sorted((k.backend, k.name, k.priority) for k in own)


def _take(record: Any, options: dict[str, Any]) -> Any:
    """Makes an options record of its own keywords, and removes them from `options`."""
    return record(**{f.name: options.pop(f.name) for f in fields(record) if f.name in options})


def _keep_for_study(folder: Path, output: Path) -> Path:
    kept = output.with_name(output.name + ".failed")
    with staged(kept):
        return publish(folder, kept).folder
