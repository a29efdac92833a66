"""Two ways to guess how a sequence goes on. A wrong guess costs time, and changes no answer."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from sharktank_like.runtime.calls import Call, Engine, Kind, Span
from sharktank_like.runtime.pages import PagedCache, Pages, pages_to_hold
from sharktank_like.runtime.request import Request

_NGRAM = 3


class Drafter(Protocol):
    def draft(self, request: Request, count: int) -> list[int]:
        """Up to `count` tokens."""

    def forget(self, request: Request) -> None: ...


@dataclass
class _Index:
    followers: dict[tuple[int, ...], int] = field(default_factory=dict)
    """For each n-gram, the position after its latest occurrence."""
    length: int = _NGRAM


class NgramDrafter:
    """Finds the last few tokens earlier in the sequence, and proposes what followed them there."""

    def __init__(self) -> None:
        self._indices = defaultdict[Request, _Index](_Index)

    def draft(self, request: Request, count: int) -> list[int]:
        tokens, index = request.tokens, self._indices[request]
        for position in range(index.length, len(tokens)):
            index.followers[tuple(tokens[position - _NGRAM : position])] = position
        index.length = max(index.length, len(tokens))
        start = index.followers.get(tuple(tokens[-_NGRAM:]))
        if start is None:
            return []
        found = tokens[start : start + count]
        return (found * count)[:count]  # a short period repeats

    def forget(self, request: Request) -> None:
        self._indices.pop(request, None)


@dataclass
class _Shadow:
    """A request, as the smaller model has it in its cache."""

    pages: Pages = field(default_factory=dict)
    computed: int = 0
    guessed: list[int] = field(default_factory=list)
    """Tokens after the computed ones, which the cache holds too, and which may be wrong."""


class ModelDrafter:
    """Proposes a smaller model's greedy tokens."""

    def __init__(self, engine: Engine, target: Engine, most_running: int) -> None:
        self._engine, self._limits, self._target = engine, engine.limits, target
        most = pages_to_hold(self._limits, [self._limits.max_seq_len] * most_running)
        self._cache = PagedCache(engine, dict.fromkeys(most, 1), most)
        self._shadows = defaultdict[Request, _Shadow](_Shadow)

    def draft(self, request: Request, count: int) -> list[int]:
        tokens, shadow, limits = request.tokens, self._shadows[request], self._limits
        for guess in shadow.guessed:
            if shadow.computed == len(tokens) - 1 or tokens[shadow.computed] != guess:
                break
            shadow.computed += 1
        shadow.guessed = []
        # A long prompt is read a chunk a step, so that it holds up no other request.
        start, stop = shadow.computed, min(len(tokens), shadow.computed + limits.tokens_per_prefill)
        count = min(count, limits.max_seq_len + 1 - len(tokens))
        if count < 1 or not self._cache.prepare(shadow.pages, start, stop + count - 1):
            return []
        draft, shadow.computed = [self._best_after(tokens[start:stop], start, shadow)], stop
        if stop < len(tokens):
            return []
        while len(draft) < count:
            draft.append(self._best_after(draft[-1:], stop + len(draft) - 1, shadow))
        shadow.guessed = draft[:-1]
        return draft

    def forget(self, request: Request) -> None:
        self._cache.release(self._shadows.pop(request, _Shadow()).pages)

    def _best_after(self, tokens: list[int], start: int, shadow: _Shadow) -> int:
        limits, kind = self._limits, self._kind_for(len(tokens))
        # One vocabulary may be padded further than the other.
        last = min(limits.vocabulary_size, self._target.limits.vocabulary_size) - 1
        tokens = [min(token, last) for token in tokens]
        rows = [[token] for token in tokens] if kind == "decode" else [tokens]
        spans = [Span.of(row, start + n, shadow.pages) for n, row in enumerate(rows)]
        call = Call.of(kind, spans, limits.batch_size(kind, len(rows)), limits.stride)
        logits, ids = self._engine.run(call, self._cache.storage, best_only=True)
        best = int(logits[len(rows) - 1, 0].argmax())
        token = best if ids is None else int(ids[len(rows) - 1, 0, best])
        return self._target.agree_on(min(token, last))

    def _kind_for(self, count: int) -> Kind:
        return "decode" if self._limits.batch_size("decode", count) >= count else "prefill"
