"""A bundle: the folder that export writes. It holds no absolute path of its own, so it can move."""

import hashlib
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from sharktank_like.export.manifest import FORMAT_VERSION, Device, Manifest, Probe, Stage
from sharktank_like.support import irpa, records
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import PathLike, read_json, require_file
from sharktank_like.support.flags import as_flags
from sharktank_like.support.outputs import replace_folder, scratch_beside, write_json
from sharktank_like.support.tokenizer import DEFINITION_FILE, SETTINGS_FILE

MANIFEST = "manifest.json"
PROBES = "probes.json"
CONFIG = "config.json"
STEPS = "steps.json"
KERNELS = "kernels.json"
DATASET = "dataset.irpa"
SEAL_ENTRY = "__sharktank_like_seal__"

_OUR_STAGE_FILES = re.compile(
    r"model(\.stage\d+)?\.(mlir|vmfb)|parameters(\.stage\d+)?(\.rank\d+)?\.irpa"
)
_OUR_OTHER_FILES = (
    MANIFEST,
    PROBES,
    CONFIG,
    STEPS,
    KERNELS,
    DATASET,
    DEFINITION_FILE,
    SETTINGS_FILE,
)
_OUR_FILES = re.compile("|".join([_OUR_STAGE_FILES.pattern, *map(re.escape, _OUR_OTHER_FILES)]))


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
        origin = self.manifest.origin
        options = replace(self.manifest.options, target="cpu", gpu_kernels=None)
        if origin.source is None:  # the dataset is inside, so the folder cannot be the output
            words = [str(self.folder / DATASET), "-o", f"{self.folder}-rebuilt"]
        else:
            words = [origin.source, "-o", str(self.folder)]
        flags = [*as_flags(origin.quantization), *as_flags(options)]
        return shlex.join(["sharktank-like", "build", *words, *flags])

    def require_compiled(self) -> None:
        compilation = self.manifest.compilation
        if not self.manifest.origin.has_weights:
            raise InputError(
                f"{self.folder} was exported with --shapes-only, so it has no weights to run"
            )
        if compilation is None:
            raise InputError(f"{self.folder} is not compiled; {self._compile_again}")
        runtime = metadata.version("iree-base-runtime")
        if compilation.iree_version.split(".")[:2] != runtime.split(".")[:2]:
            raise InputError(
                f"{self.folder} was compiled by IREE {compilation.iree_version}, and this is "
                f"IREE {runtime}; run `{self.rebuild_command()}`"
            )

    def require_files(self, stage: Stage) -> None:
        """IREE does not check parameters' types, and computes garbage from wrong ones."""
        compilation, vmfb = self.manifest.compilation, self.folder / stage.vmfb
        if compilation is None or digest_of(vmfb) != compilation.digests.get(stage.vmfb):
            raise InputError(f"{vmfb} is damaged, or is not this bundle's; {self._compile_again}")
        for device in stage.devices:
            try:
                stored = irpa.read(self.folder / device.archive)
            except InputError as error:
                raise InputError(f"{error}; run `{self.rebuild_command()}`") from None
            problems = [
                f"{name} is {stored[name].type if name in stored else 'missing'}, not {expected}"
                for name, expected in device.parameters.items()
                if name not in stored or stored[name].type != expected
            ]
            self._refuse_archive(device, problems)

    def require_own_weights(self, stage: Stage) -> None:
        """Another model's may have the same types. Validation leaves this to the numbers."""
        for device in stage.devices:
            seal = irpa.read(self.folder / device.archive).get(SEAL_ENTRY)
            if seal is None or seal.read().tobytes() != device.seal.encode():
                self._refuse_archive(device, ["it was exported from other weights, or otherwise"])

    @property
    def _compile_again(self) -> str:
        return f"run `sharktank-like compile {shlex.quote(str(self.folder))}`"

    def _refuse_archive(self, device: Device, problems: list[str]) -> None:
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
    with scratch_beside(output) as folder:
        folder.mkdir()
        yield folder


def publish(folder: Path, output: PathLike) -> Bundle:
    replace_folder(folder, Path(output).resolve(), _OUR_FILES)
    return Bundle(output)


def digest_of(path: Path) -> str:
    require_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
