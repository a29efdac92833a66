"""Runs a pipelined bundle with one process per stage, on one host or several."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.calls import Call, Engine, Scores
from sharktank_like.runtime.channel import Channel, require_own_place, shared_switchboard
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.link import lost
from sharktank_like.runtime.session import Session, empty_array, final_entry
from sharktank_like.runtime.transfers import Array
from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError


class DistributedEngine(CompiledEngine):
    """Every process makes the same calls and gets the same results, but loads only its stage."""

    channel: Channel
    """Only the engine that `serving` gives has one."""

    def __init__(self, bundle: Bundle, placement: Placement) -> None:
        stages, count = bundle.manifest.stages, launcher.process_count()
        if count != len(stages):
            raise InputError(
                f"{bundle.folder} has {len(stages)} stages, so it takes {len(stages)} processes, "
                f"not {count}"
            )
        self._board, self._number = shared_switchboard(), launcher.process_number()
        self._last_stage, self._last = stages[-1], count - 1
        self._model = hashlib.sha256(repr(bundle.manifest).encode()).digest()
        with self._board.channel(self._model, f"the bundle {bundle.folder}") as channel:
            with channel.working():
                super().__init__(bundle, placement, [self._number])
            channel.barrier()

    @property
    def sessions(self) -> list[Session]:
        require_own_place()
        return super().sessions

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._board.refuse(str(error))
            raise

    @contextmanager
    def serving(self, identity: object) -> Iterator[Engine]:
        with self._board.channel((self._model, identity), "the prompt or an option") as channel:
            engine = copy.copy(self)
            engine.channel = channel
            yield engine

    def run(self, call: Call, cache: Any, *, best_only: bool = False) -> Scores:
        (session,), (caches,), channel = self.sessions, cache, self.channel
        first, length = call.tokens, call.tokens.shape[1]
        if self._number > 0:
            first = empty_array(session.stage.entries[call.entry].arguments[0], length)
            self._receive(first, self._number - 1)
        with channel.working():
            results = session.run(call, first, caches, best_only=best_only)
        if self._number == self._last:
            for result in results:
                channel.send_to_all(result.tobytes())
            return Scores(*results)
        channel.send(results[0].tobytes(), self._number + 1)
        last_entry = final_entry(self._last_stage, call, best_only)
        results = [empty_array(p, length) for p in self._last_stage.entries[last_entry].results]
        for result in results:
            self._receive(result, self._last)
        return Scores(*results)

    def require_alive(self) -> None:
        link = self._board.link
        if link.failure or link.exited:
            raise lost(link.failure or f"stage {min(link.exited)} has exited")

    def agree_on(self, token: int) -> int:
        chosen = np.array([token], np.int64)
        if self._number == 0:
            self.channel.send_to_all(chosen.tobytes())
        else:
            self._receive(chosen, 0)
        return int(chosen[0])

    def _receive(self, array: Array, source: int) -> None:
        array[...] = np.frombuffer(self.channel.receive(source), array.dtype).reshape(array.shape)
