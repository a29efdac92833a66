"""`export_bundle`: a bundle that is not compiled yet, and copies of its files for other tools."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sharktank_like.building.bundles import export
from sharktank_like.building.origin import split_inputs
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import CONFIG, Bundle, is_reserved
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.publishing import refuse_bundle_file
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.hf.modules import is_torch_module
from sharktank_like.checkpoints.sources import Source
from sharktank_like.export.memory_plan import MemoryPlan, plan_memory
from sharktank_like.support import records
from sharktank_like.support.arguments import Lora, as_path, as_switch, take_options
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.outputs import refuse_overwriting, replacing
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import Dataset


@dataclass(frozen=True)
class Exported:
    """It stands for its folder wherever a path is taken."""

    folder: Path
    target: str
    entries: tuple[str, ...]
    memory: MemoryPlan | None
    """Only of a decoder."""

    def __fspath__(self) -> str:
        return str(self.folder)

    def __str__(self) -> str:
        entries = ", ".join(self.entries)
        heading = f"Exported {entries} for {self.target} to {self.folder}"
        return heading if self.memory is None else f"{heading}\n{self.memory}"

    def to_json(self) -> dict[str, Any]:
        memory = records.to_json(self.memory)
        return {"bundle": str(self.folder), "entries": list(self.entries), "memory": memory}


@dataclass(frozen=True)
class _Copies:
    output_mlir: Path | None = None
    output_config: Path | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, as_path(value, name))

    @property
    def by_file(self) -> dict[str, Path]:
        paths = {"model.mlir": self.output_mlir, CONFIG: self.output_config}
        return {name: path for name, path in paths.items() if path is not None}


def export_bundle(
    source: Source, output: PathLike, *, lora: Lora = None, shapes_only: bool = False, **flags: Any
) -> Exported:
    """Writes MLIR and parameters. The keywords are the command's flags.

    Unlike `build`, it quantizes only if a `scheme` is named.
    """
    if flags.get("scheme") is None:
        flags["scheme"] = "none"
    quantization, own, options, copies = take_options(
        flags, QuantizeOptions, ModuleOptions, ExportOptions, _Copies
    )
    output, shapes_only = as_path(output, "the output"), as_switch(shapes_only, "shapes_only")
    if copies.output_mlir and options.pipeline_parallelism_size > 1:
        raise InputError("a pipeline has one MLIR file per stage, so use -o and not --output-mlir")
    source, adapters = split_inputs(source, lora, output)
    inputs = [*adapters] if isinstance(source, Dataset) else [source, *adapters]
    inputs += [quantization.calibration] if quantization.calibration else []
    _refuse_harmful_copies(copies, inputs, output.resolve())

    if not isinstance(source, Dataset) and is_torch_module(source):
        from sharktank_like.building.modules import export_hub_module  # slow to import

        if shapes_only or copies.output_config:
            raise InputError("--shapes-only and --output-config are for our own decoders")
        bundle = export_hub_module(source, adapters, output, quantization, own, options)
    else:
        own.refuse_for_decoder()
        bundle = export(
            source, output, quantization, options, lora=adapters, shapes_only=shapes_only
        )
    _write_copies(copies, bundle)
    manifest = bundle.manifest
    memory = None if manifest.interface else plan_memory(manifest)
    return Exported(output, manifest.target, tuple(manifest.entries), memory)


def _refuse_harmful_copies(copies: _Copies, inputs: list[PathLike], output: Path) -> None:
    paths = {name: path.resolve() for name, path in copies.by_file.items()}
    if len(set(paths.values())) < len(paths):
        raise InputError("--output-mlir and --output-config name the same file")
    for name, path in paths.items():
        if path == output / name:
            continue
        for given in inputs:
            refuse_overwriting(given, path)
        if path.is_dir() or output.is_relative_to(path):
            raise InputError(f"{path} is a folder; name a file to write")
        if path.parent == output and is_reserved(path.name):
            raise InputError(f"the bundle needs the name {path}; choose another")
        refuse_bundle_file(path)


def _write_copies(copies: _Copies, bundle: Bundle) -> None:
    for name, path in copies.by_file.items():
        if path.resolve() != (bundle.folder / name).resolve():
            with replacing(path) as temporary:
                shutil.copyfile(bundle.folder / name, temporary)
    if copies.output_mlir and bundle.manifest.origin.has_weights:
        archives = ", ".join(str(bundle.folder / each.archive) for each in bundle.manifest.devices)
        notice(f"this MLIR takes its parameters from {archives}, not from the source")
