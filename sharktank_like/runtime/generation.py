"""Runs an engine in the caller's thread: scoring a sequence, and continuing some."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.bundle.pools import STATE
from sharktank_like.runtime.calls import Call, Engine, Floats, Span
from sharktank_like.runtime.pages import PagedCache, Pages, pages_to_hold
from sharktank_like.runtime.request import Delta, Request
from sharktank_like.runtime.scheduler import Scheduler
from sharktank_like.runtime.speculation import Speculation

NEW_TOKENS_AT_FIRST = 1024
"""Each sequence starts with room for these, so that most requests allocate once."""
_KEPT_STATES = 2


def score(engine: Engine, tokens: Sequence[int]) -> Floats:
    """The logits of every position."""
    limits = replace(engine.limits, tokens_per_prefill=TOKENS_PER_CALL)
    with engine.checking():
        tokens = limits.check_prompt(tokens)
    with engine.serving(("score", tokens)) as engine:
        counts, parts = pages_to_hold(limits, [len(tokens)]), []
        cache, pages = PagedCache(engine, counts, counts), Pages()
        for start in range(0, len(tokens), TOKENS_PER_CALL):
            new, size = tokens[start : start + TOKENS_PER_CALL], limits.batch_size("score", 1)
            cache.prepare(pages, start, start + len(new))
            call = Call.of("score", [Span.of(new, start, pages)], size, limits.stride)
            parts.append(engine.run(call, cache.storage).logits[0, : len(new)])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def generate(
    engine: Engine,
    requests: Sequence[Request],
    kept: list[PagedCache] | None = None,
    speculation: Speculation | None = None,
) -> Iterator[tuple[Request, Delta]]:
    """With `kept`, it takes a cache from there and leaves it there, for a conversation's prefix."""
    # Processes often seed by their rank. All go on with the first one's tokens.
    identity = [
        (
            r.tokens,
            r.max_new_tokens,
            replace(r.sampling, seed=None),
            sorted(r.end_tokens),
            r.stop.strings,
        )
        for r in requests
    ]
    with engine.serving((identity, speculation)) as own:
        # In a pipeline, two processes' threads might take different caches.
        kept = kept if own is engine else None
        scheduler = None
        for request in requests:
            request.finish_reason = None if request.max_new_tokens else "length"
        while scheduler is None or not scheduler.is_idle:
            if scheduler is None or scheduler.cache.is_inherited:
                if not (unfinished := [r for r in requests if r.finish_reason is None]):
                    return
                scheduler = _scheduler_for(own, unfinished, kept, speculation)
            yield from list(scheduler.step())  # a caller may fork between two items
        if kept is not None:
            kept[:] = [scheduler.cache]


def _scheduler_for(
    engine: Engine,
    requests: Sequence[Request],
    kept: list[PagedCache] | None,
    speculation: Speculation | None,
) -> Scheduler:
    limits, decodes = engine.limits, any(request.max_new_tokens > 1 for request in requests)
    together = limits.batch_size("decode" if decodes else "prefill", len(requests))
    lengths = [min(len(r.tokens) + NEW_TOKENS_AT_FIRST, r.final_length) for r in requests]
    finals = [limits.max_seq_len] if kept is not None else [r.final_length for r in requests]
    sizes, most = (pages_to_hold(limits, sorted(own)[-together:]) for own in (lengths, finals))
    if kept is not None and STATE in most:
        most[STATE] += _KEPT_STATES
    sizes = {pool: min(size, most[pool]) for pool, size in sizes.items()}
    cache = _take(kept) or PagedCache(engine, sizes, most)
    scheduler = Scheduler(engine, cache, together, speculation)
    for request in requests:
        scheduler.add(request)
    return scheduler


def _take(kept: list[PagedCache] | None) -> PagedCache | None:
    try:
        cache = (kept or []).pop()
    except IndexError:  # another thread may have it
        return None
    return None if cache.is_inherited else cache
