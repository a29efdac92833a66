"""A bundle: the folder that export writes. It holds no absolute path of its own, so it can move."""

import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from sharktank_like.export.manifest import FORMAT_VERSION, Manifest, Probe, Stage
from sharktank_like.support import irpa, records, tokenizer
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import (
    PathLike,
    read_json,
    require_file,
    temporary_sibling,
    write_json,
)
from sharktank_like.support.flags import as_flags

MANIFEST = "manifest.json"
PROBES = "probes.json"
CONFIG = "config.json"
DATASET = "dataset.irpa"

_OUR_FILES = {MANIFEST, PROBES, CONFIG, DATASET, tokenizer.DEFINITION_FILE, tokenizer.SETTINGS_FILE}
_OUR_STAGE_FILES = re.compile(
    r"model(\.stage\d+)?\.(mlir|vmfb)|parameters(\.stage\d+)?(\.rank\d+)?\.irpa"
)


def is_bundle(path: PathLike) -> bool:
    """Other tools write a `manifest.json` too, so that file alone is no proof."""
    folder = Path(path)
    return (folder / MANIFEST).is_file() and any(
        _OUR_STAGE_FILES.fullmatch(file.name) for file in folder.iterdir()
    )


class Bundle:
    def __init__(self, folder: PathLike) -> None:
        self.folder = Path(folder)
        path = self.folder / MANIFEST
        if not path.exists():
            problem = f"it has no {MANIFEST}" if self.folder.exists() else "it does not exist"
            raise InputError(f"{folder} is not a bundle: {problem}; make one with `build`")
        record = read_json(path)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {record.get('format_version')}, and this release "
                f"reads version {FORMAT_VERSION}; upgrade sharktank-like"
            )
        self.manifest = records.from_json(Manifest, record, str(path))

    def update(self, manifest: Manifest) -> None:
        write_json(self.folder / MANIFEST, records.to_json(manifest))
        self.manifest = manifest

    def probes(self) -> dict[str, dict[str, Probe]]:
        """By the stage's MLIR file, and then by name."""
        path = self.folder / PROBES
        return records.from_json(dict[str, dict[str, Probe]], read_json(path), str(path))

    def rebuild_command(self) -> str:
        """Makes the same bundle for this machine, with this IREE."""
        origin, options = self.manifest.origin, replace(self.manifest.options, target="cpu")
        if origin.source is None:  # the dataset is inside, so the folder cannot be the output
            words = [str(self.folder / DATASET), "-o", f"{self.folder}-rebuilt"]
        else:
            words = [origin.source, "-o", str(self.folder)]
        flags = [*as_flags(origin.quantization), *as_flags(options)]
        return shlex.join(["sharktank-like", "build", *words, *flags])

    def require_compiled(self) -> None:
        compile_again = f"run `sharktank-like compile {shlex.quote(str(self.folder))}`"
        compilation = self.manifest.compilation
        if not self.manifest.origin.has_weights:
            raise InputError(
                f"{self.folder} was exported with --shapes-only, so it has no weights to run"
            )
        if compilation is None:
            raise InputError(f"{self.folder} is not compiled; {compile_again}")
        runtime = metadata.version("iree-base-runtime")
        if compilation.iree_version.split(".")[:2] != runtime.split(".")[:2]:
            raise InputError(
                f"{self.folder} was compiled by IREE {compilation.iree_version}, and this is "
                f"IREE {runtime}; run `{self.rebuild_command()}`"
            )

    def require_files(self, stage: Stage) -> None:
        """IREE does not check parameters' types, and computes garbage from wrong ones."""
        require_file(self.folder / stage.vmfb)
        for device in stage.devices:
            stored = irpa.read(self.folder / device.archive)
            problems = [
                f"{name} is {stored[name].type if name in stored else 'missing'}, not {expected}"
                for name, expected in device.parameters.items()
                if name not in stored or stored[name].type != expected
            ]
            heading = f"{self.folder / device.archive} is not this bundle's"
            raise_problems(f"{heading}; run `{self.rebuild_command()}`", problems)


@contextmanager
def staged(output: PathLike) -> Iterator[Path]:
    """Yields a hidden folder to fill, which is removed unless `publish` has put it in place."""
    output = Path(output).resolve()
    if output.exists() and not is_bundle(output) and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} is neither a bundle nor an empty folder; choose another output")
    if Path.cwd().is_relative_to(output):
        raise InputError(f"{output} is replaced as a whole, so run this from outside it")
    folder = temporary_sibling(output)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def publish(folder: Path, output: PathLike) -> Bundle:
    """Replaces `output` by `folder`. Files that the user had put there are carried over."""
    destination = Path(output).resolve()
    earlier = temporary_sibling(destination)
    if destination.exists():
        destination.rename(earlier)
    folder.rename(destination)
    if earlier.exists():
        for path in earlier.iterdir():
            is_ours = path.name in _OUR_FILES or _OUR_STAGE_FILES.fullmatch(path.name)
            if not is_ours and not (destination / path.name).exists():
                path.rename(destination / path.name)
        shutil.rmtree(earlier)
    return Bundle(output)
