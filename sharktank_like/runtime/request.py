"""One sequence to continue: how its tokens are picked, and when it ends."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from sharktank_like.runtime.calls import Floats, Integers
from sharktank_like.runtime.pages import Pages
from sharktank_like.runtime.sampling import Logprob, Sampling, logprob_of
from sharktank_like.support.detokenizer import Detokenizer
from sharktank_like.support.stop_strings import StopStrings

FinishReason = Literal["stop", "length"]


class Guide(Protocol):
    """Keeps a continuation to a grammar."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def suspends_stop(self) -> bool:
        """Whether stop strings do not count now, as inside a tool call."""

    def restrict(self, logits: Floats) -> Floats: ...

    def accept(self, token: int) -> None: ...


class Delta(NamedTuple):
    """What one step adds to a request. The last has a `finish_reason` or an `error`."""

    token: int | None = None
    """None for an end token."""
    text: str = ""
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    error: Exception | None = None

    @property
    def is_last(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then each new token."""
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: Collection[int] = ()
    draw: int = 0
    """Tells apart the samples for one prompt and seed."""
    detokenizer: Detokenizer | None = None
    stop: StopStrings = field(default_factory=StopStrings)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    guide: Guide | None = None
    top_logprobs: int | None = None
    """Asks for each token's log-probability, and for those of so many alternatives."""
    scores_prompt: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.prompt_logprobs: list[Logprob] = []
        """From its second token on."""
        self.finish_reason: FinishReason | None = None
        self._generator = self.sampling.generator(self.draw)
        # The rest is the scheduler's.
        self.keys: list[bytes] = []
        self.pages: Pages = {}
        self.computed = 0
        """How many of the tokens the cache holds."""
        self.reused = 0
        """How many it held already, when the request began."""
        self.drafted = self.accepted = 0
        self.was_preempted = False

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def final_length(self) -> int:
        return self.prompt_length + self.max_new_tokens

    @property
    def is_up_to_date(self) -> bool:
        """Whether the cache holds all tokens but the newest."""
        return self.computed == len(self.tokens) - 1

    @property
    def needs_all_logits(self) -> bool:
        is_shaped = self.guide is not None or bool(self.logit_bias) or self.sampling.counts_tokens
        return is_shaped or self.top_logprobs is not None

    @property
    def takes_the_best(self) -> bool:
        return self.sampling.takes_the_best and not self.needs_all_logits

    @property
    def has_prompt_to_score(self) -> bool:
        return self.scores_prompt and len(self.prompt_logprobs) < self.prompt_length - 1

    def score_prompt(self, logits: Floats, start: int) -> None:
        """`logits` are those of the positions from `start` on."""
        stop = min(start + len(logits), self.prompt_length - 1)
        for position in range(len(self.prompt_logprobs), stop):
            row, token = logits[position - start], self.tokens[position + 1]
            self.prompt_logprobs.append(logprob_of(token, row, self.top_logprobs or 0))

    def advance(self, logits: Floats, ids: Integers | None, agree: Callable[[int], int]) -> Delta:
        """Picks the next token. `ids` are those of the logits, unless all are there."""
        if self.max_new_tokens == 0:
            self.finish_reason = "length"
            return Delta(finish_reason=self.finish_reason)
        choice = self.sampling.pick(self._shaped(logits, ids), self._generator)
        token = agree(choice if ids is None else int(ids[choice]))
        self.tokens.append(token)
        count, is_end = self.top_logprobs, token in self.end_tokens
        logprob = None if count is None else logprob_of(token, logits, count)
        if self.guide is not None and not is_end:
            self.guide.accept(token)
        text = "" if is_end or not self.detokenizer else self._cut(self.detokenizer.add(token))
        has_ended = is_end or self.stop.found or (self.guide is not None and self.guide.is_complete)
        if has_ended or len(self.tokens) == self.final_length:
            text += self._cut(self.detokenizer.rest() if self.detokenizer else "")
            text += self.stop.rest()
            self.finish_reason = "stop" if has_ended or self.stop.found else "length"
        return Delta(None if is_end else token, text, logprob, self.finish_reason)

    def _cut(self, piece: str) -> str:
        is_suspended = self.guide is not None and self.guide.suspends_stop
        return self.stop.rest() + piece if is_suspended else self.stop.add(piece)

    def _shaped(self, logits: Floats, ids: Integers | None) -> Floats:
        logits = self.sampling.penalize(logits, ids, self.tokens)
        if self.sampling.counts_tokens:
            logits = self.sampling.penalize_counts(logits, self.new_tokens)
        if self.logit_bias:
            logits = logits.copy()
            logits[list(self.logit_bias)] += np.array(list(self.logit_bias.values()), np.float32)
        return logits if self.guide is None else self.guide.restrict(logits)
