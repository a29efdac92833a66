"""The loops that feed an engine: scoring a sequence, and continuing some."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.runtime.calls import Call, Engine, Floats, Kind, Scores, Span
from sharktank_like.runtime.pages import GrowingCache, Pages
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.support.reporting import notice


def score(engine: Engine, tokens: Sequence[int]) -> Floats:
    """The logits of every position."""
    limits = engine.limits
    with engine.checking():
        tokens = limits.check_prompt(tokens)
    with engine.serving(("score", tokens)) as engine:
        cache, parts = GrowingCache(engine, [len(tokens)], [len(tokens)], TOKENS_PER_CALL), []
        pages: Pages = {}
        for start in range(0, len(tokens), TOKENS_PER_CALL):
            new, size = tokens[start : start + TOKENS_PER_CALL], limits.batch_size("score", 1)
            cache.prepare(pages, start, start + len(new))
            call = Call.of("score", [Span.of(new, start, pages)], size, limits.stride)
            parts.append(engine.run(call, cache.storage).logits[0, : len(new)])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass
class _Request:
    number: int
    tokens: list[int]
    final_length: int
    generator: np.random.Generator
    pages: Pages = field(default_factory=dict)
    cached: int = 0
    """How many of the tokens the engine has seen."""


@dataclass(frozen=True)
class Generation:
    engine: Engine
    sampling: Sampling
    max_new_tokens: int
    end_tokens: Collection[int]

    def run(self, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
        """Yields (the prompt's number, its next token). End tokens are not yielded."""
        with self.engine.checking():
            requests = [self._request(number, prompt) for number, prompt in enumerate(prompts)]
        return self._serve(requests if self.max_new_tokens else [])

    def _request(self, number: int, prompt: Sequence[int]) -> _Request:
        limits = self.engine.limits
        tokens = limits.check_prompt(prompt)
        room = limits.max_seq_len - len(tokens) + 1  # the last token is never fed back
        if room < self.max_new_tokens:
            notice(f"the context of {limits.max_seq_len} has room for only {room} new tokens")
        final_length = len(tokens) + min(room, self.max_new_tokens)
        return _Request(number, tokens, final_length, self.sampling.generator(number))

    def _serve(self, requests: list[_Request]) -> Iterator[tuple[int, int]]:
        # Processes often seed by their rank. All go on with the first one's tokens.
        options = replace(self.sampling, seed=None), self.max_new_tokens, sorted(self.end_tokens)
        with self.engine.serving((options, [request.tokens for request in requests])) as engine:
            yield from replace(self, engine=engine)._run_all(requests)

    def _run_all(self, requests: list[_Request]) -> Iterator[tuple[int, int]]:
        limits = self.engine.limits
        together = limits.batch_size(
            "decode" if self.max_new_tokens > 1 else "prefill", len(requests)
        )
        for first in range(0, len(requests), together):
            active = requests[first : first + together]
            cache, unread = self._empty_cache(active), list(active)
            while active:
                if cache.is_inherited:
                    cache, unread = self._empty_cache(active), list(active)
                kind: Kind = "prefill" if unread else "decode"
                batch = (unread or active)[: limits.batch_size(kind, len(unread or active))]
                scores = self._feed(kind, batch, cache)
                for row, request in enumerate(batch):
                    if request.cached < len(request.tokens):
                        continue
                    unread = [other for other in unread if other is not request]
                    token = self.engine.agree_on(self._pick(scores, row, request))
                    request.tokens.append(token)
                    if token not in self.end_tokens:
                        yield request.number, token
                    if token in self.end_tokens or len(request.tokens) == request.final_length:
                        active = [other for other in active if other is not request]
                        cache.release(request.pages)

    def _empty_cache(self, requests: Sequence[_Request]) -> GrowingCache:
        for request in requests:
            request.pages, request.cached = {}, 0
        lengths = [len(request.tokens) for request in requests]
        finals = [request.final_length for request in requests]
        return GrowingCache(self.engine, lengths, finals, self.engine.limits.tokens_per_prefill)

    def _feed(self, kind: Kind, batch: Sequence[_Request], cache: GrowingCache) -> Scores:
        limits, spans = self.engine.limits, []
        for request in batch:
            new = request.tokens[request.cached : request.cached + limits.tokens_per_prefill]
            cache.prepare(request.pages, request.cached, request.cached + len(new))
            spans.append(Span.of(new, request.cached, request.pages))
            request.cached += len(new)
        call = Call.of(kind, spans, limits.batch_size(kind, len(spans)), limits.stride)
        return self.engine.run(call, cache.storage, best_only=self.sampling.takes_the_best)

    def _pick(self, scores: Scores, row: int, request: _Request) -> int:
        token_ids = None if scores.token_ids is None else scores.token_ids[row, 0]
        logits = self.sampling.penalize(scores.logits[row, 0], token_ids, request.tokens)
        choice = self.sampling.pick(logits, request.generator)
        return choice if token_ids is None else int(token_ids[choice])
