"""Keeps the finished parts of a long job on disk, so that it goes on after a kill."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from sharktank_like.bundle.folder import digest_of
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.spilling import spill
from sharktank_like.support import irpa
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import logger, notice
from sharktank_like.types.dataset import Dataset, entries_of
from sharktank_like.types.theta import Theta

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    folder: Path | None = None
    """With none, parts only move out of memory."""

    def within(self, name: str) -> "Progress":
        return Progress(self.folder and self.folder / name)

    def find(self, name: str) -> Dataset | None:
        path = self.folder and self.folder / f"{name}.irpa"
        return Dataset.load(path) if path and path.exists() else None

    def keep(self, name: str, part: Dataset) -> Dataset:
        """Returns the same, mapped from disk."""
        if self.folder is None:
            return Dataset(part.properties, Theta(spill(part.root_theta.flatten())))
        irpa.write(path := self.folder / f"{name}.irpa", entries_of(part))
        return Dataset.load(path)

    def kept(self, name: str, work: Callable[[], Dataset]) -> Dataset:
        return self.find(name) or self.keep(name, work())

    def kept_json(self, name: str, work: Callable[[], T]) -> T:
        return self.kept(name, lambda: Dataset({name: work()}, Theta({}))).properties[name]

    def discard(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder)


@contextmanager
def resumable(model: Model, options: QuantizeOptions) -> Iterator[Progress]:
    """A folder in the user's cache, named by all that the result depends on, until it is done."""
    text = options.calibration and digest_of(Path(options.calibration))
    inputs = model.to_dataset().fingerprint(), replace(options, calibration=None), text
    key = hashlib.sha256(repr((metadata.version("sharktank-like"), inputs)).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "sharktank-like" / "tuning" / key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is tuning the same model, in {folder}") from None
        if any(folder.glob("*.irpa")):
            notice(f"tuning goes on from where an earlier run stopped, in {folder}")
        else:
            logger.info("Tuning keeps its progress in %s", folder)
        try:
            yield (progress := Progress(folder))
        except BaseException:
            if folder.exists():
                notice(f"tuning's progress stays in {folder}, for the next run to go on from")
            raise
        progress.discard()
