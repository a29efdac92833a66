"""Notices and progress. Both go through `logging`; commands turn progress on."""

import logging
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger("sharktank_like")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_SIGNS = 20


def notice(message: str) -> None:
    """Tells the user about something that they might not expect."""
    logger.warning("notice: %s", message)


@contextmanager
def timed(description: str) -> Iterator[None]:
    """Announces a long step that cannot be counted, and says now and then that it goes on."""
    logger.info("%s ...", description)
    start, done = time.monotonic(), threading.Event()

    def show_life() -> None:
        while not done.wait(_SECONDS_BETWEEN_SIGNS):
            logger.info("%s: %.0f s so far", description, time.monotonic() - start)

    threading.Thread(target=show_life, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    logger.info("%s: done in %.1f s", description, time.monotonic() - start)


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Iterates with a progress bar on a terminal, and an occasional line in a log."""
    if logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from rich import console, progress

        stderr = console.Console(stderr=True)
        yield from progress.track(items, description, len(items), console=stderr)
        return
    logger.info("%s ...", description)
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            logger.info("%s: %d of %d", description, done, len(items))
            last_line = time.monotonic()
        yield item


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


@contextmanager
def keeping_root_logger() -> Iterator[None]:
    """IREE logs to the root logger, which then sets itself up to print, if it has no handler."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
