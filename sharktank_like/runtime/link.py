"""Messages between processes, over gloo, that fail soon when one of the processes is gone."""

import atexit
import functools
import queue
import threading
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from numpy.typing import NDArray
from torch import distributed

from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError, LostProcessError

_SECONDS_TO_JOIN = 45
_SECONDS_OF_SILENCE = 30
_SECONDS_BETWEEN_BEATS = 0.5
_SECONDS_TO_WIND_DOWN = 2
_NO_LIMIT = timedelta(days=7)


class Link:
    """A stage may take minutes, so a message has no time limit. A heartbeat beside it has one.

    A process that dies closes its sockets, which the others notice at once. The heartbeat is for
    a host that just goes silent.
    """

    def __init__(self) -> None:
        try:
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=timedelta(seconds=_SECONDS_TO_JOIN))
            silence = timedelta(seconds=_SECONDS_OF_SILENCE)
            self._beats = distributed.new_group(backend="gloo", timeout=silence)
            self._messages = distributed.new_group(backend="gloo", timeout=_NO_LIMIT)
        except (RuntimeError, ValueError) as error:
            raise _lost(error) from None
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        self._server = threading.Thread(target=self._serve, daemon=True)
        self._server.start()
        atexit.register(self._leave)

    def send(self, array: NDArray[Any], to: int) -> None:
        self._do(lambda: distributed.send(_bytes(array), to, self._messages))

    def receive(self, array: NDArray[Any], source: int) -> None:
        self._do(lambda: distributed.recv(_bytes(array), source, self._messages))

    def broadcast(self, array: NDArray[Any], source: int) -> None:
        self._do(lambda: distributed.broadcast(_bytes(array), source, self._messages))

    def require_same(self, value: object, description: str) -> None:
        digest = zlib.crc32(repr(value).encode())
        extremes = torch.tensor([digest, -digest])
        self._do(lambda: distributed.all_reduce(extremes, distributed.ReduceOp.MAX, self._messages))
        if extremes.sum() != 0:
            raise InputError(f"{description} is not the same in every process")

    def _do(self, request: Callable[[], object]) -> None:
        """gloo's waits cannot be interrupted, so another thread does the waiting."""
        if self._failure is None:
            self._requests.put(request)
            self._failure = self._outcomes.get()
        if self._failure is not None:
            raise _lost(self._failure)

    def _serve(self) -> None:
        while request := self._requests.get():
            try:
                request()
                self._outcomes.put(None)
            except RuntimeError as error:
                self._outcomes.put(error)

    def _beat(self) -> None:
        """Goes on until any process says that it is leaving."""
        someone_leaves = torch.zeros(1)
        try:
            while not someone_leaves:
                someone_leaves.fill_(self._leaving.wait(_SECONDS_BETWEEN_BEATS))
                distributed.all_reduce(someone_leaves, group=self._beats)
        except RuntimeError as error:
            self._outcomes.put(error)

    def _leave(self) -> None:
        """A thread that came back from gloo while Python shuts down would abort the process."""
        self._leaving.set()
        self._requests.put(None)
        self._heart.join(_SECONDS_OF_SILENCE if self._failure is None else _SECONDS_TO_WIND_DOWN)
        self._server.join(_SECONDS_TO_WIND_DOWN)
        if not (self._heart.is_alive() or self._server.is_alive()):
            if distributed.is_initialized():
                distributed.destroy_process_group(self._beats)
                distributed.destroy_process_group(self._messages)
            del self._beats, self._messages  # which waits for gloo's own threads


@functools.cache
def shared_link() -> Link:
    return Link()


def _bytes(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view("uint8"))


def _lost(error: Exception) -> LostProcessError:
    return LostProcessError(
        f"stage {launcher.process_number()} stops: another process of the pipeline has died or "
        f"does not answer ({str(error).splitlines()[0][:200]})"
    )
