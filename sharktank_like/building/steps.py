"""Lets `build` skip a step whose inputs, options and tools are those of the earlier bundle."""

import functools
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from sharktank_like.bundle.folder import STEPS
from sharktank_like.support import records
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.outputs import link_or_copy, write_json
from sharktank_like.support.reporting import logger

_TOOLS = ("torch", "numpy", "tokenizers", "iree-base-compiler", "iree-base-runtime")


@dataclass(frozen=True)
class _Done:
    key: str
    files: dict[str, str]
    """What the step wrote, each with its size and time."""
    result: Any


class Steps:
    """Runs steps that write into `folder`, or takes over what they wrote into `earlier`."""

    def __init__(self, folder: Path, earlier: Path | None = None) -> None:
        self.folder, self._earlier = folder, earlier
        self._before: dict[str, _Done] = {}
        self._done: dict[str, _Done] = {}
        if earlier is not None:
            with suppress(InputError):  # with no record, or a damaged one, every step is run
                record = read_json(earlier / STEPS)
                self._before = records.from_json(dict[str, _Done], record, STEPS)

    def run(
        self, name: str, inputs: object, work: Callable[[], Any], *, always: bool = False
    ) -> Any:
        """Returns what `work` does, which must be JSON. `inputs` is all that it depends on."""
        key = hashlib.sha256(repr((_tool_versions(), inputs)).encode()).hexdigest()
        before, present = self._before.get(name), set(self.folder.iterdir())
        if before and before.key == key and not always and self._take_over(before):
            logger.info("%s: skipped, since nothing that it depends on has changed", name)
            result = before.result
        else:
            result = work()
        written = set(self.folder.iterdir()) - present
        self._done[name] = _Done(key, {path.name: _stamp(path) for path in written}, result)
        return result

    def key_of(self, name: str) -> str:
        return self._done[name].key

    def save(self) -> None:
        """Stamps the files as they are now, since a later step may have added to one."""
        record = {
            name: vars(done) | {"files": {file: _stamp(self.folder / file) for file in done.files}}
            for name, done in self._done.items()
        }
        write_json(self.folder / STEPS, record, indent=None)

    def _take_over(self, done: _Done) -> bool:
        assert self._earlier is not None
        present = {path.name: _stamp(path) for path in self._earlier.iterdir() if path.is_file()}
        if not done.files.items() <= present.items():
            return False
        for file in done.files:
            link_or_copy(self._earlier / file, self.folder / file)
        return True


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


@functools.cache
def _tool_versions() -> str:
    """Our own source stands in for our version, which a checkout's edits do not change."""
    digest, root = hashlib.sha256(), Path(__file__).parents[1]
    for folder in sorted(root.iterdir()):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return json.dumps([digest.hexdigest(), *map(metadata.version, _TOOLS)])
