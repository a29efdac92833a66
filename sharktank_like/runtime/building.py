"""`export` and `build`: the steps from a source to a bundle, and the bundle's safe arrival."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from sharktank_like.checkpoints.sources import Source
from sharktank_like.export.bundle import Bundle, publish, staged
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.export.exporter import export_model
from sharktank_like.export.options import ExportOptions
from sharktank_like.export.origin import prepare, prepare_shapes
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import Prompt
from sharktank_like.runtime.validation.bundles import validate_bundle
from sharktank_like.runtime.validation.report import Report
from sharktank_like.runtime.validation.scenario import choose_prompt
from sharktank_like.support.errors import ValidationError
from sharktank_like.support.files import PathLike, refuse_overwriting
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

    A bundle that fails validation raises `ValidationError`, and does not replace `output`.
    """
    quantization, export = _take(QuantizeOptions, options), _take(ExportOptions, options)
    placement = _take(Placement, options)
    for name in options:
        raise TypeError(f"build() got an unexpected keyword argument {name!r}")
    if not isinstance(source, Dataset):
        refuse_overwriting(source, output)

    with staged(output) as folder:
        model, origin = prepare(source, quantization, folder)
        bundle = export_model(model, origin, export, folder)
        tokens = choose_prompt(bundle, prompt)
        compile_bundle(bundle, compiler_flags)
        report = validate_bundle(bundle, model, tokens, placement)
        if not report.passed:
            kept = _keep_for_study(folder, Path(output).resolve())
            raise ValidationError(f"validation failed, so the bundle went to {kept}", report)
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
        if shapes_only:
            model, origin = prepare_shapes(source, quantization)
        else:
            model, origin = prepare(source, quantization, folder)
        export_model(model, origin, options, folder)
        return publish(folder, output)


def _take(record: Any, options: dict[str, Any]) -> Any:
    """Makes an options record of its own keywords, and removes them from `options`."""
    return record(**{f.name: options.pop(f.name) for f in fields(record) if f.name in options})


def _keep_for_study(folder: Path, output: Path) -> Path:
    kept = output.with_name(output.name + ".failed")
    with staged(kept):
        return publish(folder, kept).folder
