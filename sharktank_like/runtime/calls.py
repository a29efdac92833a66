"""The arguments of one call of a model, and what an engine that takes them looks like."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sharktank_like.bundle.manifest import TOKENS_PER_CALL
from sharktank_like.bundle.pools import CACHE, STATE, TABLES, Pool
from sharktank_like.support.errors import InputError
from sharktank_like.support.tokenizer import Tokenizer

Kind = Literal["prefill", "decode", "score"]
Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
PageCounts = int | Mapping[Pool, int]
"""For every pool alike, or for each."""

PADDING_PAGE = 0


class Span(NamedTuple):
    """Some new tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    other_pages: Mapping[Pool, Sequence[int]] = {}

    @classmethod
    def of(cls, tokens: Sequence[int], start: int, pages: Mapping[Pool, Sequence[int]]) -> "Span":
        others = {pool: list(own) for pool, own in pages.items() if pool != CACHE}
        return cls(tokens, start, list(pages.get(CACHE, ())), others)


@dataclass(frozen=True)
class Call:
    kind: Kind
    tokens: Integers
    start_positions: Integers
    seq_lens: Integers
    page_ids: Integers
    other_tables: Mapping[Pool, Integers] = field(default_factory=dict)
    steps: int = 1
    """Of decode. Each after the first takes the best tokens of the one before."""

    @classmethod
    def of(
        cls, kind: Kind, spans: Sequence[Span], batch_size: int, stride: int, steps: int = 1
    ) -> "Call":
        """Pads rows to whole pages, and the batch with rows that have no tokens."""
        longest = max(len(span.tokens) for span in spans)
        length = 1 if kind == "decode" else pages_for(longest, stride) * stride
        page_count = pages_for(max(span.start for span in spans) + length + steps - 1, stride)
        tokens = np.zeros((batch_size, length), np.int64)
        starts, lengths = np.zeros((2, batch_size), np.int64)
        tables = {
            pool: np.full((batch_size, 1 if pool == STATE else page_count), PADDING_PAGE, np.int64)
            for pool in (CACHE, *spans[0].other_pages)
        }
        for row, span in enumerate(spans):
            tokens[row, : len(span.tokens)] = span.tokens
            for pool, pages in ((CACHE, span.pages), *span.other_pages.items()):
                tables[pool][row, : len(pages)] = pages[:page_count]
            starts[row], lengths[row] = span.start, span.start + len(span.tokens)
        return cls(kind, tokens, starts, lengths, tables.pop(CACHE), tables, steps)

    @property
    def tables(self) -> dict[Pool, Integers]:
        return {CACHE: self.page_ids, **self.other_tables}

    @property
    def arguments(self) -> dict[str, Integers]:
        """By the names of an entry's ports."""
        rows = {"start_positions": self.start_positions, "seq_lens": self.seq_lens}
        return {"tokens": self.tokens, **rows, **{TABLES[p]: t for p, t in self.tables.items()}}

    @property
    def entry(self) -> str:
        return f"{self.kind}_bs{len(self.tokens)}"

    @property
    def pick_entry(self) -> str:
        return f"pick_bs{len(self.tokens)}"

    @property
    def new_tokens(self) -> Integers:
        return self.seq_lens - self.start_positions


class Scores(NamedTuple):
    logits: Floats
    """[N, 1 or L, V], or [N, 1, k] from a bundle exported with `--top-k`, or [N, steps, 1]."""
    token_ids: Integers | None = None
    """Unless all logits are there, the token that each logit belongs to."""


@dataclass(frozen=True)
class Limits:
    vocabulary_size: int
    max_seq_len: int
    stride: int
    batch_sizes: dict[Kind, tuple[int, ...]]
    top_k: int | None = None
    tokens_per_prefill: int = TOKENS_PER_CALL
    """Bounds the memory for activations, however long a prompt is."""
    pools: Mapping[Pool, int | None] = field(default_factory=lambda: {CACHE: None})
    """Each with the most keys that a query sees in it, if there is a limit."""
    mixes_tokens: bool = False
    """Whether a token's result depends on the rest of its call, through a scale per tensor."""
    runs_ahead: bool = False
    """Whether a call may have several steps."""

    def batch_size(self, kind: Kind, rows: int) -> int:
        """The smallest that holds `rows`, or else the largest."""
        sizes = self.batch_sizes[kind]
        if not sizes:
            flag = "--skip-decode" if kind == "decode" else "--skip-prefill"
            raise InputError(f"this needs a {kind} entry, and the bundle was exported with {flag}")
        return min((size for size in sizes if size >= rows), default=max(sizes))

    def room_after(self, prompt_length: int) -> int:
        """For new tokens. The last is never fed back, so it takes none."""
        return self.max_seq_len - prompt_length + 1

    def check_prompt(self, tokens: Sequence[int]) -> list[int]:
        if len(tokens) == 0:
            raise InputError("the prompt is empty")
        if len(tokens) > self.max_seq_len:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which is past the context length of "
                f"{self.max_seq_len}; shorten it"
            )
        ids = np.asarray(tokens)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError("token ids must be a flat list of whole numbers")
        size = self.vocabulary_size
        if outside := ids[(ids < 0) | (ids >= size)].tolist():
            raise InputError(f"token {outside[0]} is outside the vocabulary of {size}")
        return ids.tolist()


class Engine(ABC):
    limits: Limits
    tokenizer: Tokenizer | None
    end_tokens: tuple[int, ...]
    generation_config: dict[str, Any]

    @abstractmethod
    def new_cache(self, page_counts: PageCounts) -> Any: ...

    @abstractmethod
    def grow_cache(self, cache: Any, page_counts: PageCounts) -> Any:
        """A larger cache that starts with the pages of `cache`, which is not to be used again."""

    @abstractmethod
    def copy_page(self, cache: Any, pool: Pool, source: int, target: int) -> None: ...

    @abstractmethod
    def run(self, call: Call, cache: Any, *, best_only: bool = False) -> Scores:
        """`best_only` allows it to return just each row's best logit."""

    def checking(self) -> AbstractContextManager[None]:
        """Goes around the checks of a request, so that other processes learn if it fails them."""
        return nullcontext()

    def serving(self, identity: object) -> AbstractContextManager["Engine"]:
        """Goes around a request, and gives the engine for it.

        Where several processes run one model, they match their requests by `repr(identity)`.
        """
        return nullcontext(self)

    def require_alive(self) -> None:
        """Where several processes run one model, fails if one of them is gone."""
        return

    def agree_on(self, token: int) -> int:
        """Where several processes run one model, makes them all go on with the same token."""
        return token


def count_in(pool: Pool, counts: PageCounts) -> int:
    return counts if isinstance(counts, int) else counts[pool]


def pages_for(tokens: int, stride: int) -> int:
    return -(-tokens // stride)


def allocate_pages(lengths: Sequence[int], stride: int) -> tuple[list[range], int]:
    """Pages for sequences that grow to `lengths`, and the size of a cache that holds them."""
    ranges, end = [], PADDING_PAGE + 1
    for length in lengths:
        ranges.append(range(end, end + pages_for(length, stride)))
        end = ranges[-1].stop
    return ranges, end
