"""Carries messages between processes, over gloo, and notices when one of them is gone."""

import os
import queue
import struct
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from sharktank_like.runtime.forks import never_free_in_children
from sharktank_like.runtime.gate import at_very_end
from sharktank_like.support import launcher
from sharktank_like.support.errors import LostProcessError

_SECONDS_TO_JOIN = 45
_SECONDS_OF_SILENCE = 30
_SECONDS_BETWEEN_BEATS = 0.5

_LENGTH = struct.Struct("<q")
_BEAT, _GOODBYE = -1, -2  # in place of a length
_FIRST_BYTES = 4096
"""gloo must know a size to receive. This holds the length, and all of a short message."""
_PIECE_BYTES = 2**22
"""The limit on silence applies to each piece, not to all of a long message."""


class Link:
    """gloo's waits cannot be interrupted, so two threads for each other process do the waiting.

    A message is thus sent whole or not at all. A process that dies closes its sockets, which the
    others notice at once. Heartbeats are for a host that just goes silent.
    """

    def __init__(self, deliver: Callable[[int, memoryview], None]) -> None:
        """`deliver` gets each message and its source, in the order that the source sent them."""
        try:
            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=timedelta(seconds=_SECONDS_TO_JOIN))
            silence = timedelta(seconds=_SECONDS_OF_SILENCE)
            self._group: Any = distributed.new_group(backend="gloo", timeout=silence)
        except (RuntimeError, ValueError) as error:
            raise lost(error) from None
        self._world = distributed.group.WORLD  # which a child must not free either
        never_free_in_children(self)
        self._deliver, self._pid = deliver, os.getpid()
        self.peers = [n for n in range(launcher.process_count()) if n != launcher.process_number()]
        self.failure: Exception | None = None
        self.exited: set[int] = set()
        self._outboxes = {peer: queue.SimpleQueue[bytes | None]() for peer in self.peers}
        self._threads = [
            threading.Thread(target=self._serve, args=(job, peer), daemon=True)
            for job in (self._send_all, self._receive_all)
            for peer in self.peers
        ]
        for thread in self._threads:
            thread.start()
        at_very_end(self._leave)

    def post(self, message: bytes, to: int) -> None:
        """Never waits, so a generator that is being collected may call it."""
        self._outboxes[to].put(message)

    def _serve(self, job: Callable[[int], None], peer: int) -> None:
        try:
            job(peer)
        except (RuntimeError, MemoryError) as error:
            self.failure = self.failure or error.with_traceback(None)
        self._outboxes[peer].put(None)  # the answer to a goodbye ends the peer's receiver

    def _send_all(self, peer: int) -> None:
        while True:
            try:
                message = self._outboxes[peer].get(timeout=_SECONDS_BETWEEN_BEATS)
            except queue.Empty:
                self._send(_BEAT, b"", peer)
                continue
            if message is None:
                self._send(_GOODBYE, b"", peer)
                return
            self._send(len(message), message, peer)

    def _send(self, length: int, message: bytes, peer: int) -> None:
        data = bytearray(max(_FIRST_BYTES, _LENGTH.size + len(message)))
        _LENGTH.pack_into(data, 0, length)
        data[_LENGTH.size : _LENGTH.size + len(message)] = message
        for piece in [_tensor(data, 0, _FIRST_BYTES), *_later_pieces(data)]:
            self._group.send([piece], peer, 0).wait()

    def _receive_all(self, peer: int) -> None:
        first = bytearray(_FIRST_BYTES)
        first_piece = _tensor(first, 0, _FIRST_BYTES)
        while True:
            self._group.recv([first_piece], peer, 0).wait()
            (length,) = _LENGTH.unpack_from(first)
            if length == _GOODBYE:
                self.exited.add(peer)
                return
            if length != _BEAT:
                data = first.ljust(_LENGTH.size + length)  # always a copy
                for piece in _later_pieces(data):
                    self._group.recv([piece], peer, 0).wait()
                self._deliver(peer, memoryview(data)[_LENGTH.size : _LENGTH.size + length])

    def _leave(self) -> None:
        """A thread that came back from gloo while Python shuts down would abort the process."""
        if self._pid != os.getpid():
            return
        for outbox in self._outboxes.values():
            outbox.put(None)
        for thread in self._threads:
            thread.join(_SECONDS_OF_SILENCE)
        if not any(thread.is_alive() for thread in self._threads):
            if distributed.is_initialized() and distributed.group.WORLD is self._world:
                distributed.destroy_process_group(self._group)
            del self._group, self._world  # which waits for gloo's own threads


def lost(cause: object) -> LostProcessError:
    first_line = str(cause).partition("\n")[0]
    return LostProcessError(
        f"stage {launcher.process_number()} stops: another process of the pipeline has died or "
        f"does not answer ({first_line[:200]})"
    )


def _later_pieces(data: bytearray) -> list[torch.Tensor]:
    starts = range(_FIRST_BYTES, len(data), _PIECE_BYTES)
    return [_tensor(data, start, min(_PIECE_BYTES, len(data) - start)) for start in starts]


def _tensor(data: bytearray, start: int, count: int) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8, offset=start, count=count)
