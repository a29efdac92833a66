"""What follows export for every kind of bundle: compiling, and the bundle's safe arrival."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sharktank_like.building.readme import write_readme
from sharktank_like.building.steps import Steps
from sharktank_like.bundle.folder import README, SELF_CHECK, STEPS, Bundle, digest_of
from sharktank_like.bundle.manifest import Compilation
from sharktank_like.bundle.publishing import our_files, publish, staged
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.support import records
from sharktank_like.support.errors import InputError, ValidationError
from sharktank_like.support.outputs import unused_path
from sharktank_like.support.reporting import notice
from sharktank_like.validation.report import Report


def compile_step(steps: Steps, bundle: Bundle, flags: Sequence[str]) -> None:
    def work() -> dict[str, Any]:
        compile_bundle(bundle, flags)
        return records.to_json(bundle.manifest.compilation)

    sources = [digest_of(bundle.folder / stage.mlir) for stage in bundle.manifest.stages]
    uses_files = any(re.search("dump|print|file|spec|library", flag) for flag in flags)
    inputs = sources, bundle.manifest.target_flags, list(flags)
    record = steps.run("Compiling", inputs, work, always=uses_files)
    compilation = records.from_json(Compilation, record, STEPS)
    bundle.update(replace(bundle.manifest, compilation=compilation))


def finish(steps: Steps, bundle: Bundle, output: Path, report: Report | None = None) -> Bundle:
    """Puts the bundle in place of `output`, unless it has failed validation."""
    write_readme(bundle)
    if report is not None and not report.passed:
        kept = _keep_for_study(bundle.folder, output.resolve())
        cause = "validation failed" if report.failures else "it is too far from its source"
        raise ValidationError(f"{cause}, so the bundle went to {kept}", report)
    steps.save()
    return _publish(bundle.folder, output)


def _publish(folder: Path, output: Path) -> Bundle:
    """A bundle can do without two of its files, so the user's own of those names stay."""
    for name in {README, SELF_CHECK} - our_files(output):
        if (output / name).exists() and (folder / name).exists():
            notice(f"{output / name} is not as we wrote it, so it stays, in place of ours")
            (folder / name).unlink()
    return publish(folder, output)


def _keep_for_study(folder: Path, output: Path) -> Path:
    kept = output.with_name(output.name + ".failed")
    try:
        with staged(kept):
            return _publish(folder, kept).folder
    except InputError:  # somebody else's files are in the way
        return publish(folder, unused_path(kept)).folder
