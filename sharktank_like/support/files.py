"""Reading files as people save them."""

import codecs
import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_HEADER_BYTES, MOST_NESTING, require_at_most

PathLike = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_UNFINISHED_SUFFIXES = (".part", ".incomplete", ".crdownload", ".download")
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
    if not path.exists():
        refuse_unfinished(path.parent, glob.escape(path.name))
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """For libraries that take only UTF-8 paths, where a folder's name may be any bytes."""
    if not any("\udc80" <= character <= "\udcff" for character in str(path)):
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def refuse_unfinished(folder: Path, pattern: str) -> None:
    """For a file that is missing: looks for what browsers and download tools leave in its place."""
    for suffix in _UNFINISHED_SUFFIXES:
        if path := next(folder.glob(pattern + suffix), None):
            raise InputError(f"{path} is an unfinished download; let it finish, or start it again")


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
    require_at_most(len(text), MOST_HEADER_BYTES, f"the size of {origin}")
    try:
        value = json.loads(text)
    except RecursionError:
        raise InputError(f"{origin} is nested more than {MOST_NESTING} deep") from None
    except ValueError as error:
        raise InputError(f"{origin} is not valid JSON: {error}") from None
    require_at_most(_depth(value), MOST_NESTING, f"the nesting of {origin}")
    if not isinstance(value, dict):
        raise InputError(f"{origin} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    require_file(path)
    require_at_most(path.stat().st_size, MOST_HEADER_BYTES, f"the size of {path}")
    return parse_json_object(read_text(path), path)


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        children = (item.values() if isinstance(item, dict) else item for item in level)
        depth, level = depth + 1, [child for each in children for child in each]
    return depth
