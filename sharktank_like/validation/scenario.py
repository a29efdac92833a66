"""The calls that validation makes: every entry, on shuffled, partly filled pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.pools import CACHE, Pool
from sharktank_like.runtime.calls import PADDING_PAGE, Call, Kind, Limits, Span
from sharktank_like.runtime.compiled import limits_of
from sharktank_like.runtime.llm import Prompt, encode_prompt
from sharktank_like.runtime.pages import Pages, needed_pages
from sharktank_like.support.tokenizer import Tokenizer

_DEFAULT_TEXT = (
    "The lighthouse keeper climbed the 112 steps every evening, trimmed the wick, and wrote the "
    "weather in his log. On the night of 3 March, however, the page stayed empty, because"
)
_MOST_TOKENS_PER_CALL = 256  # a probe returns every intermediate result of every token
_LATER_CHUNK = 5
_DECODE_STEPS, _DECODE_STEPS_WITHOUT_PREFILL = 2, 8


@dataclass(frozen=True)
class Scenario:
    calls: list[Call]
    """They share one cache, in this order."""
    page_counts: dict[Pool, int]


def choose_prompt(bundle: Bundle, prompt: Prompt | None) -> list[int]:
    limits, tokenizer = limits_of(bundle.manifest), Tokenizer.from_folder(bundle.folder)
    if prompt is not None:
        return limits.check_prompt(encode_prompt(tokenizer, prompt))
    tokens = tokenizer.encode(_DEFAULT_TEXT) if tokenizer else []
    tokens = [token for token in tokens if token < limits.vocabulary_size] or [0]
    return tokens[: max(1, limits.max_seq_len - _DECODE_STEPS)]


def plan(limits: Limits, prompt: Sequence[int]) -> Scenario:
    """The first row of each call reads the prompt. Other rows, and what follows it, are random."""
    planner = _Planner(limits, prompt)
    steps = list(planner.steps())
    # One page more is for padding, and one is for nothing to touch.
    counts = {pool: 2 + used for pool, used in planner.pages_used.items()}
    shuffled = {pool: 1 + planner.random.permutation(count - 1) for pool, count in counts.items()}

    def place(span: Span) -> Span:
        numbers, pages = {CACHE: span.pages, **span.other_pages}, {}
        for pool, order in shuffled.items():
            gone = needed_pages(limits, pool, span.start, span.start).start
            pages[pool] = [PADDING_PAGE] * gone + order[numbers[pool][gone:]].tolist()
        return Span.of(span.tokens, span.start, pages)

    calls = [Call.of(kind, [*map(place, rows)], len(rows), limits.stride) for kind, rows in steps]
    return Scenario(calls, counts)


@dataclass
class _Row:
    length: int = 0
    pages: Pages = field(default_factory=dict)


class _Planner:
    def __init__(self, limits: Limits, prompt: Sequence[int]) -> None:
        self.limits, self.prompt = limits, prompt
        self.random = np.random.default_rng(0)
        self.rows: dict[int, _Row] = {}
        self.pages_used = dict.fromkeys(limits.pools, 0)

    def steps(self) -> Iterator[tuple[Kind, list[Span]]]:
        limits, sizes = self.limits, self.limits.batch_sizes
        length = max(len(self.prompt), limits.stride + _LATER_CHUNK + 1)
        length = min(length, limits.max_seq_len)
        first = min(max(1, length - _LATER_CHUNK), _MOST_TOKENS_PER_CALL)
        for size in sizes["score"]:
            yield "score", self._advance(size, first)
        for size in sizes["prefill"]:
            self.rows.clear()
            yield "prefill", self._advance(size, first)
            for start in range(first, length, _MOST_TOKENS_PER_CALL):
                yield "prefill", self._advance(size, min(length - start, _MOST_TOKENS_PER_CALL))
        for size in sizes["decode"]:
            for _ in range(_DECODE_STEPS if sizes["prefill"] else _DECODE_STEPS_WITHOUT_PREFILL):
                yield "decode", self._advance(size, 1)

    def _advance(self, size: int, count: int) -> list[Span]:
        return [self._span(number, max(1, count - 3 * number)) for number in range(size)]

    def _span(self, number: int, count: int) -> Span:
        row = self.rows.setdefault(number, _Row())
        if row.length + count > self.limits.max_seq_len:
            row = self.rows[number] = _Row()
        start, row.length = row.length, row.length + count
        for pool in self.limits.pools:
            held = row.pages.setdefault(pool, [])
            while len(held) < needed_pages(self.limits, pool, start, row.length).stop:
                held.append(self.pages_used[pool])
                self.pages_used[pool] += 1
        given = list(self.prompt[start : row.length]) if number == 0 else []
        filler = self.random.integers(0, self.limits.vocabulary_size, count - len(given))
        return Span.of([*given, *filler.tolist()], start, row.pages)
