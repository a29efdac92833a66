"""Writing so that a failure, or being killed, damages nothing."""

import ctypes
import glob
import itertools
import json
import os
import platform
import re
import secrets
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike

_HOST = f"{zlib.crc32(platform.node().encode()):08x}"
_LEFTOVER = re.compile(r"\..+\.[0-9a-f]{8}-\d+-[0-9a-f]{8}\.partial", re.DOTALL)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_TORCH_SUFFIXES = (".pt", ".pth", ".bin")
_BESIDE_TORCH_FILES = re.compile(r"config\.|params\.|tokenizer|generation_config|consolidated")
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".bin", ".pth", ".model", ".txt", ".jinja")


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden name on the same file system, which nothing mistakes for a finished output.

    What it names is removed afterwards, and so is what killed commands left beside `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name[:50]}.{_HOST}"
    for leftover in path.parent.glob(f"{glob.escape(stem)}-*-*.partial"):
        if not _is_running(leftover.name.split("-")[-2]):
            _remove(leftover)
    scratch = path.with_name(f"{stem}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield scratch
    except OSError as error:
        if error.errno and error.filename is None:  # a failed write does not say where
            error.filename = str(path)
        raise
    finally:
        _remove(scratch)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` if all goes well."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device or a pipe; name a file to write")
    with scratch_beside(path) as temporary:
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)


def replace_folder(new: Path, destination: Path, our_files: Collection[str]) -> None:
    """In one step where the file system can, with the files that the user had put there.

    The earlier folder ends up at `new`.
    """
    if not destination.exists():
        new.rename(destination)
        return
    refuse_clashes(new, destination, our_files)
    for path in destination.iterdir():
        if path.name not in our_files and not _LEFTOVER.fullmatch(path.name):
            link_or_copy(path, new / path.name)
    shutil.copymode(destination, new)
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(destination))
    if exchange is None or exchange(*names, _RENAME_EXCHANGE) != 0:
        aside = f"{destination.name[:50]}.earlier-{secrets.token_hex(4)}"
        earlier = destination.rename(destination.with_name(aside))
        new.rename(destination)
        earlier.rename(new)


def refuse_clashes(new: Path, destination: Path, our_files: Collection[str]) -> None:
    taken = (destination / path.name for path in new.iterdir() if path.name not in our_files)
    if theirs := sorted(str(path) for path in taken if os.path.lexists(path)):
        raise InputError(
            f"we did not write {', '.join(theirs)}, and the new output needs that name; "
            "move it away, or choose another output"
        )


def unused_path(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def link_or_copy(source: PathLike, destination: PathLike) -> None:
    if Path(source).is_dir() and not Path(source).is_symlink():
        shutil.copytree(source, destination, symlinks=True, copy_function=link_or_copy)
        return
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)


def refuse_overwriting(source: PathLike, output: PathLike) -> None:
    given, written = as_path(source, "the source"), as_path(output, "the output").resolve()
    if not given.exists():
        return
    parts: Iterable[Path] = given.iterdir() if given.is_dir() else ()
    if given.suffix in _TORCH_SUFFIXES:  # its config and tokenizer lie beside it
        parts = (part for part in given.parent.iterdir() if _BESIDE_TORCH_FILES.match(part.name))
    is_part = any(
        part.resolve() == written and part.suffix in _CHECKPOINT_SUFFIXES for part in parts
    )
    if is_part or given.resolve().is_relative_to(written):
        raise InputError(f"writing {output} would overwrite the input {source}; choose another")


def _is_running(process_id: str) -> bool:
    return not process_id.isdecimal() or Path("/proc", process_id).exists()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
