"""Continuous batching: requests join and leave between steps, and share one cache.

A prompt is always computed by prefill, and a new token by decode, whose sums differ in their last
bits. So neither the prefix cache nor starting over can change an answer.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence

from sharktank_like.runtime.calls import Call, Engine, Kind, Scores, Span
from sharktank_like.runtime.pages import PagedCache, prefix_keys
from sharktank_like.runtime.request import Delta, Request
from sharktank_like.runtime.speculation import Speculation, Speculator
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import LARGEST_BATCH

Row = tuple[Request, Span]
Deltas = list[tuple[Request, Delta]]

_MOST_STEPS, _SECONDS_AHEAD = 8, 0.05


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        cache: PagedCache,
        most_running: int,
        speculation: Speculation | None = None,
        *,
        is_serving: bool = False,
    ) -> None:
        """Every request must fit the cache by itself.

        When serving, decode steps do not wait for a whole prompt, and no request affects another.
        """
        self.engine, self.cache, self._limits = engine, cache, engine.limits
        self._most_running, self._is_serving = most_running, is_serving
        self._speculator = speculation.speculator(engine, most_running) if speculation else None
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """The oldest first."""
        self.preemptions = 0
        self._seconds_per_step = _SECONDS_AHEAD

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.running

    @property
    def _could_admit(self) -> bool:
        return bool(self.waiting) and len(self.running) < self._most_running

    def add(self, request: Request) -> None:
        request.pages, request.computed = {}, 0
        if not self._limits.mixes_tokens:
            request.keys = prefix_keys(request.tokens[: request.prompt_length], self._limits.stride)
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        for queue in (self.waiting, self.running):
            if request in queue:
                queue.remove(request)
        self.cache.release(request.pages)
        if self._speculator is not None:
            self._speculator.forget(request)

    def step(self) -> Iterator[tuple[Request, Delta]]:
        """A token for each request that has read its prompt, and then a chunk for the others."""
        return itertools.chain.from_iterable(self.calls())

    def calls(self) -> Iterator[Deltas]:
        """`step`, by the calls of the model that it takes."""
        self._admit()
        reading = [r for r in self.running if r.computed < r.prompt_length]
        writing = [r for r in self.running if r.computed >= r.prompt_length]
        if self._is_serving or not reading:
            yield from self._feed_all("decode", writing)
        yield from self._feed_all("prefill", reading)

    def _admit(self) -> None:
        """Few prompts are read at a time, so that later ones find their prefixes in the cache."""
        while self._could_admit:
            reading = sum(request.computed < request.prompt_length for request in self.running)
            if reading >= self._rows("prefill"):
                return
            request = self.waiting[0]
            # The last token of a prompt is computed again, for its logits.
            usable = (request.prompt_length - 1) // self._limits.stride
            keys = [] if request.has_prompt_to_score else request.keys[:usable]
            reused = self.cache.admit(request.pages, keys, len(request.tokens))
            if reused is None:
                return
            request.computed = reused
            if not request.was_preempted:  # or it would count its own pages
                request.reused = reused
            self.running.append(self.waiting.popleft())

    def _rows(self, kind: Kind) -> int:
        has_drafts = kind == "decode" and self._speculator is not None
        most = self._limits.batch_size(kind, LARGEST_BATCH if has_drafts else self._most_running)
        return 1 if self._is_serving and self._limits.mixes_tokens else most

    def _feed_all(self, kind: Kind, requests: list[Request]) -> Iterator[Deltas]:
        batches: dict[Kind, dict[Request, Span]] = {kind: {}, "score": {}}
        for request in requests:
            stop = self._end_of_chunk(request) if kind == "prefill" else request.computed + 1
            if self._make_room(request, stop):
                is_cut = self._limits.top_k is not None and request.needs_all_logits
                new = request.tokens[request.computed : stop]
                span = Span.of(new, request.computed, request.pages)
                batches["score" if is_cut or request.has_prompt_to_score else kind][request] = span
        for own, spans in batches.items():
            items = list(spans.items())
            if own == "decode" and self._speculator is not None:
                items += self._drafted_rows(self._speculator, list(spans))
            while items:
                rows = self._rows(own)
                yield self._feed(own, items[:rows])
                items = items[rows:]

    def _drafted_rows(self, speculator: Speculator, requests: Sequence[Request]) -> list[Row]:
        """They take only rows and pages that no request needs."""
        rows: list[Row] = []
        for request in requests:
            length, pages = len(request.tokens), request.pages
            spare = self._rows("decode") - len(requests) - len(rows)
            most = min(spare, request.final_length - length - 1)
            draft = speculator.draft(request, most) if most > 0 and request.is_up_to_date else []
            if draft and self.cache.prepare(pages, length - 1, length + len(draft)):
                request.drafted += len(draft)
                rows += [(request, Span.of([t], length + n, pages)) for n, t in enumerate(draft)]
        return rows

    def _end_of_chunk(self, request: Request) -> int:
        stop = min(request.computed + self._limits.tokens_per_prefill, request.prompt_length)
        last_page = (request.prompt_length - 1) // self._limits.stride * self._limits.stride
        # A state can be kept for later requests only where a call ends.
        keeps_state = request.keys and self.cache.can_keep_a_state
        return last_page if keeps_state and request.computed < last_page < stop else stop

    def _make_room(self, request: Request, stop: int) -> bool:
        """When pages run out, the youngest request gives back its own, and starts over later."""
        while request in self.running:
            if self.cache.prepare(request.pages, request.computed, stop):
                return True
            self.remove(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            youngest.was_preempted = True
            self.preemptions += 1
        return False

    def _feed(self, kind: Kind, batch: Sequence[Row]) -> Deltas:
        size, deltas = self._limits.batch_size(kind, len(batch)), []
        best_only = kind != "score" and all(request.takes_the_best for request, _ in batch)
        steps = self._steps_ahead(batch) if kind == "decode" and best_only else 1
        spans = [Span.of(s.tokens, s.start, r.pages) for r, s in batch]
        call, began = Call.of(kind, spans, size, self._limits.stride, steps), time.perf_counter()
        scores = self.engine.run(call, self.cache.storage, best_only=best_only)
        if kind == "decode":
            self._seconds_per_step = (time.perf_counter() - began) / steps
        known = {request: len(request.tokens) for request, _ in batch}
        for step, (row, (request, span)) in itertools.product(range(steps), enumerate(batch)):
            is_draft = span.start >= known[request]
            if is_draft and request.tokens[span.start :] != span.tokens:
                continue
            if request not in self.running:  # it has ended in an earlier row or step
                continue
            request.accepted += is_draft
            request.computed += len(span.tokens)
            if span.start < request.prompt_length:
                self.cache.remember(request.pages, request.keys, span.start, request.computed)
            try:
                delta = self._read(request, span, scores, row, step)
            except InputError as error:
                if not self._is_serving:
                    raise
                delta = Delta(error=error)
            if delta is not None:
                deltas.append((request, delta))
                if delta.is_last:
                    self.remove(request)
        return deltas

    def _steps_ahead(self, batch: Sequence[Row]) -> int:
        """Several, if the batch is all that there is to do, and they are over in a moment."""
        requests = [request for request, _ in batch]
        is_all = requests == self.running and all(request.is_up_to_date for request in requests)
        if not self._limits.runs_ahead or not is_all or self._could_admit:
            return 1
        room = min(request.final_length - len(request.tokens) for request in requests)
        steps = max(1, min(room, _MOST_STEPS, int(_SECONDS_AHEAD / self._seconds_per_step)))
        fit = all(self.cache.prepare(r.pages, r.computed, r.computed + steps) for r in requests)
        return steps if fit else 1

    def _read(
        self, request: Request, span: Span, scores: Scores, row: int, step: int
    ) -> Delta | None:
        logits = scores.logits[row, step : step + len(span.tokens)]
        if request.has_prompt_to_score:
            request.score_prompt(logits, span.start)
        if request.computed < len(request.tokens):
            return None
        ids = None if scores.token_ids is None else scores.token_ids[row, step]
        return request.advance(logits[-1], ids, self.engine.agree_on)
