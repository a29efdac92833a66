"""Runs a pipelined bundle with one process per stage, on one host or several."""

from typing import Any

import numpy as np

from sharktank_like.export.bundle import Bundle
from sharktank_like.runtime.calls import Call, Scores
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.link import shared_link
from sharktank_like.runtime.session import empty_array, final_entry
from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError


class DistributedEngine(CompiledEngine):
    """Every process makes the same calls and gets the same results, but loads only its stage."""

    def __init__(self, bundle: Bundle, placement: Placement) -> None:
        stages, count = bundle.manifest.stages, launcher.process_count()
        if count != len(stages):
            raise InputError(
                f"{bundle.folder} has {len(stages)} stages, so it takes {len(stages)} processes, "
                f"not {count}"
            )
        self._link, self._number = shared_link(), launcher.process_number()
        self._last_stage, self._last = stages[-1], count - 1
        super().__init__(bundle, placement, [self._number])
        self._link.require_same(bundle.manifest, f"the bundle {bundle.folder}")

    def run(self, call: Call, cache: Any, *, best_only: bool = False) -> Scores:
        (session,), (caches,), link = self.sessions, cache, self._link
        link.require_same((call.tokens.tobytes(), call.seq_lens.tobytes(), best_only), "the prompt")
        first, length = call.tokens, call.tokens.shape[1]
        if self._number > 0:
            first = empty_array(session.stage.entries[call.entry].arguments[0], length)
            link.receive(first, self._number - 1)
        results = session.run(call, first, caches, best_only=best_only)
        if self._number < self._last:
            link.send(results[0], self._number + 1)
            last_entry = final_entry(self._last_stage, call, best_only)
            results = [empty_array(p, length) for p in self._last_stage.entries[last_entry].results]
        for result in results:
            link.broadcast(result, self._last)
        return Scores(*results)

    def agree_on(self, token: int) -> int:
        chosen = np.array([token])
        self._link.broadcast(chosen, 0)
        return int(chosen[0])
