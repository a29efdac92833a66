"""A bundle: the folder that export writes. It holds no absolute path of its own, so it can move."""

import hashlib
import re
import shlex
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from sharktank_like.bundle.manifest import FORMAT_VERSION, Device, Interface, Manifest, Probe, Stage
from sharktank_like.support import irpa, records
from sharktank_like.support.arguments import Lora, as_path, as_paths
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import PathLike, read_json, require_file
from sharktank_like.support.flags import as_argument, as_flags
from sharktank_like.support.outputs import unused_path, write_json
from sharktank_like.support.tokenizer import DEFINITION_FILE, SETTINGS_FILE

MANIFEST = "manifest.json"
PROBES = "probes.json"
CONFIG = "config.json"
STEPS = "steps.json"
KERNELS = "kernels.json"
DATASET = "dataset.irpa"
README = "README.md"
SELF_CHECK = "self_check.json"
EXAMPLE = "example.irpa"
SEAL_ENTRY = "__sharktank_like_seal__"

_OUR_STAGE_FILES = re.compile(
    r"model(\.stage\d+)?\.(mlir|vmfb)|parameters(\.stage\d+)?(\.rank\d+)?\.irpa"
)


def is_reserved(name: str) -> bool:
    """Whether a bundle may have a file of this name."""
    fixed = (MANIFEST, PROBES, CONFIG, STEPS, KERNELS, DATASET, README, SELF_CHECK, EXAMPLE)
    return name in (*fixed, DEFINITION_FILE, SETTINGS_FILE) or bool(
        _OUR_STAGE_FILES.fullmatch(name)
    )


def is_bundle(path: PathLike) -> bool:
    """Other tools write a `manifest.json` too, so that file alone is no proof."""
    folder = as_path(path, "the source")
    return (folder / MANIFEST).is_file() and any(
        _OUR_STAGE_FILES.fullmatch(file.name) for file in folder.iterdir()
    )


def refuse_lora(bundle: PathLike, lora: Lora) -> None:
    if as_paths(lora, "lora"):
        raise InputError(f"{bundle} is a bundle, whose weights are fixed; give --lora to `build`")


class Bundle:
    def __init__(self, folder: PathLike) -> None:
        self.folder = as_path(folder, "the bundle")
        path = self.folder / MANIFEST
        if not path.exists():
            problem = f"it has no {MANIFEST}" if self.folder.exists() else "it does not exist"
            raise InputError(f"{folder} is not a bundle: {problem}; make one with `build`")
        record = read_json(path)
        if "format_version" not in record:
            raise InputError(f"{folder} is not a bundle: its {MANIFEST} is another tool's")
        if record["format_version"] != FORMAT_VERSION:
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

    def rebuild_command(self, *, for_this_cpu: bool = True) -> str:
        """Makes the same bundle with this IREE, in a new folder beside it."""
        origin, options, folder = self.manifest.origin, self.manifest.options, self.folder.resolve()
        if for_this_cpu:
            options = replace(options, target="cpu", gpu_kernels=None)
        suffix = "cpu" if for_this_cpu and self.manifest.gpu_driver else "rebuilt"
        output = unused_path(folder.with_name(f"{folder.name}-{suffix}"))
        words = [origin.source or str(folder / DATASET), "-o", str(output)]
        flags = [f"--lora={adapter}" for adapter in origin.lora if origin.source]
        flags += [*as_flags(origin.quantization), *as_flags(options)]
        if (interface := self.manifest.interface) is not None:
            plan, weights = interface.tensor_parallel_plan, words[0]
            if origin.source is None:
                keywords = f"target={options.target!r}"
                if plan:
                    size = options.tensor_parallelism_size
                    keywords += f", tensor_parallelism_size={size}, tensor_parallel_plan={plan}"
                model = f"stl.load_module(model, {weights!r})"
                return f"stl.build_module({model}, args, {str(output)!r}, {keywords}, ...)"
            flags += [f"--submodule={interface.submodule}"] if interface.submodule else []
            flags += [f"--tensor-parallel-plan={name}={style}" for name, style in plan.items()]
        return shlex.join(["sharktank-like", "build", *words, *flags])

    def require_language_model(self) -> None:
        if self.manifest.interface is not None:
            raise InputError(
                f"{self.folder} holds a torch module, not one of our decoders, so it has no cache "
                "to generate or score with; call it through sharktank_like.CompiledModule"
            )

    def require_torch_module(self) -> Interface:
        if self.manifest.interface is None:
            raise InputError(
                f"{self.folder} holds one of our decoders, not a torch module; "
                "run it through sharktank_like.LLM"
            )
        return self.manifest.interface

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
                f"IREE {runtime}; {self._build_again}"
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
                raise InputError(f"{error}; {self._build_again}") from None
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
    def _build_again(self) -> str:
        return f"run `{self.rebuild_command(for_this_cpu=False)}`"

    @property
    def _compile_again(self) -> str:
        return f"run `sharktank-like compile {as_argument(self.folder)}`"

    def _refuse_archive(self, device: Device, problems: list[str]) -> None:
        heading = f"{self.folder / device.archive} is not this bundle's"
        raise_problems(f"{heading}; {self._build_again}", problems)


def digest_of(path: Path) -> str:
    require_file(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
