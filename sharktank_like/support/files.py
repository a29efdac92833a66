"""Reading files as people save them, and writing so that a failure damages nothing."""

import codecs
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sharktank_like.support.errors import InputError

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_ENCODINGS = (  # UTF-32's mark begins with UTF-16's, so the order matters
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def require_file(path: Path) -> None:
    """Refuses a file that is missing, or that only stands in for the real one."""
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} links to a missing file; was its download finished?")
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")


def read_text(path: PathLike) -> str:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte-order mark, with any line endings."""
    path = Path(path)
    require_file(path)
    data = path.read_bytes()
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid {error.encoding} at byte {error.start}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not plain text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json_object(text: str | bytes, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{origin} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json_object(read_text(path), path)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def temporary_sibling(path: Path) -> Path:
    """A hidden name on the same file system, which nothing mistakes for a finished output."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` if all goes well."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    path = path.resolve()
    temporary = temporary_sibling(path)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def refuse_overwriting(source: PathLike, output: PathLike) -> None:
    if Path(source).exists() and Path(source).resolve().is_relative_to(Path(output).resolve()):
        raise InputError(f"writing {output} would overwrite the input {source}; choose another")
