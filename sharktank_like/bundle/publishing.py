"""Puts a new bundle in place, and touches only the files that the earlier one was made of."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sharktank_like.bundle import folder as names
from sharktank_like.bundle.folder import Bundle, is_bundle
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.outputs import refuse_clashes, replace_folder, scratch_beside
from sharktank_like.support.tokenizer import saved_files

SELF_CHECK_MARK = "sharktank-like self-check"


@contextmanager
def staged(output: PathLike) -> Iterator[Path]:
    """Yields a hidden folder to fill, which is removed unless `publish` has put it in place."""
    output = Path(output).resolve()
    our_files(output)
    if Path.cwd().is_relative_to(output):
        raise InputError(f"{output} is replaced as a whole, so run this from outside it")
    with scratch_beside(output) as folder:
        folder.mkdir()
        yield folder


def require_room(folder: Path, output: PathLike) -> None:
    """Refuses early what `publish` would refuse."""
    refuse_clashes(folder, Path(output), our_files(Path(output)))


def publish(folder: Path, output: PathLike) -> Bundle:
    destination = Path(output).resolve()
    replace_folder(folder, destination, our_files(destination))
    return Bundle(output)


def our_files(folder: Path) -> set[str]:
    """What we wrote in a folder that is to be replaced. Refuses one that is somebody else's."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    refusal = f"{folder} is neither a bundle nor an empty folder; choose another output"
    if not is_bundle(folder):
        raise InputError(refusal)
    try:
        manifest = Bundle(folder).manifest
    except InputError as error:
        raise InputError(f"{refusal} ({error})") from None
    origin = manifest.origin
    written = {
        **dict.fromkeys((names.MANIFEST, names.PROBES, names.STEPS), True),
        names.CONFIG: manifest.interface is None,
        names.EXAMPLE: manifest.interface is not None,
        **{stage.mlir: True for stage in manifest.stages},
        **{stage.vmfb: manifest.compilation is not None for stage in manifest.stages},
        **{device.archive: origin.has_weights for device in manifest.devices},
        names.KERNELS: bool(manifest.triton_kernels),
        names.DATASET: origin.has_weights and origin.source is None,
        names.README: is_our_readme(folder / names.README),
        names.SELF_CHECK: is_our_self_check(folder / names.SELF_CHECK),
    }
    return {name for name, is_ours in written.items() if is_ours} | saved_files(folder)


def refuse_bundle_file(path: Path) -> None:
    """For an output of another kind."""
    path = path.resolve()
    try:
        is_part = path.name in our_files(path.parent)
    except InputError:  # any other folder
        return
    if is_part:
        raise InputError(
            f"writing {path} would break the bundle that it is part of; choose another"
        )


def signed_readme(text: str) -> str:
    """Its last line shows whether anybody has edited it since."""
    return f"{text}<!-- written by sharktank-like, {zlib.crc32(text.encode()):08x} -->\n"


def is_our_readme(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text == signed_readme(text.rpartition("<!--")[0])


def is_our_self_check(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SELF_CHECK_MARK.encode() in file.read(64)
