"""Lets the first process of a pipeline decide what is computed, as a server must."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sharktank_like.bundle.pools import Pool
from sharktank_like.runtime.calls import Call, Engine, PageCounts, Scores
from sharktank_like.runtime.distributed import DistributedEngine
from sharktank_like.support.errors import InputError


@contextmanager
def joined(engine: Engine) -> Iterator[DistributedEngine]:
    with engine.serving("serve") as own:
        if not isinstance(own, DistributedEngine):
            raise InputError("this model has one stage, so serve it without torchrun")
        yield own


class Leader(Engine):
    """Tells the other processes of each call before it makes it. It serves one cache."""

    def __init__(self, engine: DistributedEngine) -> None:
        self._engine, self.limits, self.tokenizer = engine, engine.limits, engine.tokenizer
        self.end_tokens, self.generation_config = engine.end_tokens, engine.generation_config

    def new_cache(self, page_counts: PageCounts) -> Any:
        self._tell("new_cache", page_counts)
        return self._engine.new_cache(page_counts)

    def grow_cache(self, cache: Any, page_counts: PageCounts) -> Any:
        self._tell("grow_cache", page_counts)
        return self._engine.grow_cache(cache, page_counts)

    def copy_page(self, cache: Any, pool: Pool, source: int, target: int) -> None:
        self._tell("copy_page", pool, source, target)
        self._engine.copy_page(cache, pool, source, target)

    def run(self, call: Call, cache: Any, *, best_only: bool = False) -> Scores:
        arrays = [call.tokens, call.start_positions, call.seq_lens, call.page_ids]
        self._tell("run", call.kind, arrays, call.other_tables, best_only)
        return self._engine.run(call, cache, best_only=best_only)

    def require_alive(self) -> None:
        self._engine.require_alive()

    def dismiss(self) -> None:
        self._tell("stop")

    def _tell(self, *order: Any) -> None:
        self._engine.channel.send_to_all(json.dumps(order, default=np.ndarray.tolist).encode())


def follow(engine: DistributedEngine) -> None:
    """Until the leader dismisses it."""
    cache: Any = None
    while True:
        match json.loads(bytes(engine.channel.receive(0))):
            case ["new_cache", counts]:
                cache = engine.new_cache(counts)
            case ["grow_cache", counts]:
                cache = engine.grow_cache(cache, counts)
            case ["copy_page", pool, source, target]:
                engine.copy_page(cache, pool, source, target)
            case ["run", kind, lists, tables, best_only]:
                tokens, starts, lengths, pages = (np.array(own, np.int64) for own in lists)
                others = {pool: np.array(own, np.int64) for pool, own in tables.items()}
                call = Call(kind, tokens, starts, lengths, pages, others)
                engine.run(call, cache, best_only=best_only)
            case _:
                return
