"""Gives each request of a pipeline a channel of its own, so that none can put another out of step.

Processes find each other's request by a digest of its arguments, not by its turn: threads start in
any order, and one process may have begun a request that another never did.
"""

import functools
import hashlib
import itertools
import math
import os
import queue
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import NamedTuple

from sharktank_like.runtime.forks import cannot_inherit
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.link import Link, lost
from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError

SECONDS_OF_GRACE = 2.0
"""For this process to meet the same Ctrl-C, or the same bad input, as another has."""
SECONDS_OF_DEADLOCK = 5.0
"""For a thread that is late to make the call that everyone waits for."""

_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_A_REPORT_HOLDS = 0.5
_INTERRUPTED = "it was interrupted, or its stream was closed"

_HEADER = struct.Struct("<B16sqq")
_ANYONE = -1

_joined_by: set[int] = set()
_joining = threading.Lock()


class _Kind(IntEnum):
    OFFER = auto()  # a channel is opening
    ACCEPT = auto()  # answers an offer, or the first accept
    DATA = auto()
    END = auto()  # a channel is closed, and why
    REFUSAL = auto()  # a request was turned down before it had a channel
    STUCK = auto()  # to the first process: this one has done nothing but wait
    DEADLOCK = auto()  # from the first process: all of them have


class _Message(NamedTuple):
    source: int
    kind: int
    sender: int
    body: memoryview


class Switchboard:
    """Hands messages to channels, and knows what concerns the process as a whole."""

    def __init__(self) -> None:
        self.channels: dict[int, Channel] = {}
        self.last_activity, self.last_deadlock = time.monotonic(), -math.inf
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._stuck_at: dict[int, float] = {}
        self._own_refusals = 0
        self._refusals: dict[int, tuple[int, str]] = {}
        """By process: how many it has counted, and the last one's reason."""
        self.link = Link(self._deliver)

    @contextmanager
    def channel(self, identity: object, subject: str) -> Iterator["Channel"]:
        """Waits until every process opens one with this `identity`, which errors call `subject`."""
        require_own_place()
        key = hashlib.blake2b(repr(identity).encode(), digest_size=16).digest()
        channel, reason = Channel(self, key, next(self._numbers), subject), _INTERRUPTED
        try:
            with self._lock:
                equals = [other for other in self.channels.copy().values() if other.key == key]
                channel.turn = equals[0].turn if equals else channel.turn
                self.channels[channel.number] = channel
            channel.open()
            self._own_refusals = max([self._own_refusals, *(n for n, _ in self._all_refusals())])
            yield channel
            reason = "it has finished"
        except Exception as error:
            reason = str(error) or type(error).__name__
            raise
        finally:
            self.channels.pop(channel.number, None)
            self.tell_all(_Kind.END, key, channel.number, reason.encode(errors="replace"))

    def tell_all(self, kind: _Kind, key: bytes = b"", sender: int = 0, body: bytes = b"") -> None:
        for peer in self.link.peers:
            self.link.post(_HEADER.pack(kind, key, sender, _ANYONE) + body, peer)

    def refuse(self, reason: str) -> None:
        """Usually all processes do, and their counts stay level."""
        self._own_refusals += 1
        self.tell_all(_Kind.REFUSAL, b"", self._own_refusals, reason.encode(errors="replace"))

    def unshared_refusal(self) -> str | None:
        return next((why for n, why in self._all_refusals() if n > self._own_refusals), None)

    def share_refusal(self) -> None:
        self._own_refusals += 1

    def look_for_deadlock(self) -> None:
        """A process that computes, or is busy with other things, is just slow."""
        now = time.monotonic()
        is_working = any(channel.is_working for channel in self.channels.copy().values())
        if is_working or now - self.last_activity < SECONDS_OF_DEADLOCK:
            return
        reports = [self._stuck_at.get(peer, -math.inf) for peer in self.link.peers]
        if launcher.process_number() > 0:
            self.link.post(_HEADER.pack(_Kind.STUCK, b"", 0, _ANYONE), 0)
        elif now - min(reports) < _SECONDS_A_REPORT_HOLDS:
            self.last_deadlock = self.last_activity = now
            self.tell_all(_Kind.DEADLOCK)

    def _all_refusals(self) -> list[tuple[int, str]]:
        return list(self._refusals.copy().values())

    def _deliver(self, source: int, data: memoryview) -> None:
        kind, key, sender, receiver = _HEADER.unpack_from(data)
        body, now = data[_HEADER.size :], time.monotonic()
        if kind == _Kind.STUCK:
            self._stuck_at[source] = now
            return
        self.last_activity = now
        if kind == _Kind.DEADLOCK:
            self.last_deadlock = now
        elif kind == _Kind.REFUSAL:
            reason = f"stage {source} has refused its request: {str(body, 'utf-8')}"
            self._refusals[source] = sender, reason
        else:
            for channel in self.channels.copy().values():
                if channel.key == key and receiver in (_ANYONE, channel.number):
                    channel.inbox.put(_Message(source, kind, sender, body))


class Channel:
    """One request's messages. Other threads only add to its inbox."""

    def __init__(self, board: Switchboard, key: bytes, number: int, subject: str) -> None:
        self._board, self._link, self._subject = board, board.link, subject
        self.key, self.number, self.is_working = key, number, False
        self.inbox = queue.SimpleQueue[_Message]()
        self.turn = threading.Lock()
        """Shared by equal requests, which pair up one after another."""
        self._accepted: set[tuple[int, int]] = set()
        self._partners: dict[int, int] = {}
        """By process, the number of its channel."""
        self._data = {peer: deque[memoryview]() for peer in self._link.peers}
        self._ends: dict[int, str] = {}

    def open(self) -> None:
        """A partner must answer this very channel, which one that was abandoned never does."""
        peers = self._link.peers
        with self.turn:
            while not self.inbox.empty():  # offers that were for those before this one
                self.inbox.get()
            self._board.tell_all(_Kind.OFFER, self.key, self.number)
            self._wait(lambda: [peer for peer in peers if peer not in self._partners])

    def send(self, data: bytes, to: int) -> None:
        self._post(_Kind.DATA, to, self._partners[to], data)

    def send_to_all(self, data: bytes) -> None:
        for peer in self._link.peers:
            self.send(data, peer)

    def receive(self, source: int) -> memoryview:
        require_own_place()
        self._wait(lambda: [] if self._data[source] else [source])
        return self._data[source].popleft()

    def barrier(self) -> None:
        self.send_to_all(b"")
        for peer in self._link.peers:
            self.receive(peer)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Goes around what may take long, lest another thread's wait be taken for a deadlock."""
        self.is_working = True
        try:
            yield
        finally:
            self._board.last_activity, self.is_working = time.monotonic(), False

    def _post(self, kind: _Kind, to: int, receiver: int, body: bytes = b"") -> None:
        self._link.post(_HEADER.pack(kind, self.key, self.number, receiver) + body, to)

    def _wait(self, awaited: Callable[[], Sequence[int]]) -> None:
        """Until no process is `awaited`. A stage may take minutes, so there is no time limit."""
        start = untroubled_at = self._board.last_activity = time.monotonic()
        while peers := awaited():
            failure, exited = self._link.failure, self._link.exited.intersection(peers)
            try:  # after that look, so as to read all that a process sent before it left
                self._read(self.inbox.get(timeout=_SECONDS_BETWEEN_CHECKS))
                continue
            except queue.Empty:
                native_code()  # at exit, a daemon thread stops here
            if self._board.last_deadlock - start > SECONDS_OF_DEADLOCK / 2:
                raise InputError(
                    f"the pipeline's processes wait for each other: {self._subject} is not the "
                    "same in every process, or they do not make the same calls"
                )
            ended = next((peer for peer in peers if peer in self._ends), None)
            if ended is not None and self._ends[ended] != _INTERRUPTED:
                raise self._left(ended)
            refusal = self._board.unshared_refusal() if self._is_opening() else None
            if failure or exited:
                raise lost(failure or refusal or f"stage {min(exited)} has exited")
            if ended is None and refusal is None:
                untroubled_at = time.monotonic()
                self._board.look_for_deadlock()
            elif time.monotonic() - untroubled_at > SECONDS_OF_GRACE:
                if ended is not None:
                    raise self._left(ended)
                self._board.share_refusal()
                raise InputError(refusal)

    def _is_opening(self) -> bool:
        return len(self._partners) < len(self._link.peers)

    def _left(self, peer: int) -> InputError:
        return InputError(f"stage {peer} has left this request: {self._ends[peer]}")

    def _read(self, message: _Message) -> None:
        source, kind, sender, body = message
        if source not in self._partners and kind in (_Kind.OFFER, _Kind.ACCEPT):
            if (source, sender) not in self._accepted:
                self._accepted.add((source, sender))
                self._post(_Kind.ACCEPT, source, sender)
            if kind == _Kind.ACCEPT:
                self._partners[source] = sender
        elif self._partners.get(source) == sender:
            if kind == _Kind.DATA:
                self._data[source].append(body)
            elif kind == _Kind.END:
                self._ends[source] = str(body, "utf-8")


@functools.cache
def _join() -> Switchboard:
    return Switchboard()


def shared_switchboard() -> Switchboard:
    _joined_by.add(os.getpid())
    require_own_place()
    with _joining:  # all processes must make the same number of gloo groups
        return _join()


def require_own_place() -> None:
    if _joined_by != {os.getpid()}:
        raise cannot_inherit("its parent's place in a pipeline")
