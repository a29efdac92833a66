"""Speculative decoding: drafted tokens ride in the spare rows of a decode call.

Each row is the same sequence, one token further on. The request picks its tokens as it always
does, and a row counts only if it holds the token that was picked. So the answer stays the same,
and with a seed, so does a sample.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from sharktank_like.bundle.folder import Bundle, is_bundle
from sharktank_like.bundle.pools import STATE
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.drafters import Drafter, ModelDrafter, NgramDrafter
from sharktank_like.runtime.request import Request
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike

NGRAM = "ngram"

_SHORTEST_DRAFT = 3  # with the token that is known, a batch of 4
_LONGEST_PAUSE = 32


@dataclass
class _History:
    start: int = 0
    draft: list[int] = field(default_factory=list)
    length: int = _SHORTEST_DRAFT
    pause: int = 0


class Speculator:
    """Drafts further while whole drafts are right, and pauses ever longer while they miss."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._histories = drafter, defaultdict[Request, _History](_History)

    def draft(self, request: Request, most: int) -> list[int]:
        history, length = self._histories[request], len(request.tokens)
        if last := history.draft:
            picked = request.tokens[history.start : history.start + len(last)]
            history.length = 2 * len(last) + 1 if picked == last else _SHORTEST_DRAFT
            missed = picked[:1] != last[:1]
            history.pause = min(2 * history.pause + 1, _LONGEST_PAUSE) if missed else 0
            history.draft = []
        if length <= history.start + history.pause:
            return []
        if draft := self._drafter.draft(request, min(most, history.length)):
            history.start, history.draft = length, draft
        return draft

    def forget(self, request: Request) -> None:
        self._histories.pop(request, None)
        self._drafter.forget(request)


class Speculation:
    """What `--speculate` names. Threads may share it, as each scheduler gets its own speculator."""

    def __init__(self, how: PathLike, target: Engine, placement: Placement) -> None:
        _require_rollback(target, "this model")
        if target.limits.mixes_tokens:
            raise InputError(
                "with a dynamic scale per tensor, drafted tokens would change the answer, so this "
                "model cannot speculate"
            )
        if target.limits.batch_size("decode", 2) == 1:
            raise InputError(
                "drafts are checked as a batch, and this bundle decodes one row at a time; "
                "build it with --bs-decode 1,4,8"
            )
        self._draft_model = None if how == NGRAM else _open_draft_model(how, target, placement)

    def __repr__(self) -> str:
        """The processes of a pipeline compare it."""
        return NGRAM if self._draft_model is None else repr(self._draft_model.limits)

    def speculator(self, target: Engine, most_running: int) -> Speculator:
        if self._draft_model is None:
            return Speculator(NgramDrafter())
        return Speculator(ModelDrafter(self._draft_model, target, most_running))


def _open_draft_model(source: PathLike, target: Engine, placement: Placement) -> Engine:
    from sharktank_like.runtime.compiled import CompiledEngine

    folder = as_path(source, "speculate")
    if not is_bundle(folder):
        raise InputError(f"--speculate takes {NGRAM} or a bundle's folder, and {folder} is neither")
    engine = CompiledEngine(Bundle(folder), placement)
    _require_rollback(engine, str(folder))
    engine.limits.batch_size("prefill", 1)  # a bundle that lacks either is refused now
    engine.limits.batch_size("decode", 1)
    ours, theirs = target.tokenizer, engine.tokenizer
    if ours is None or theirs is None:
        is_alike = target.limits.vocabulary_size == engine.limits.vocabulary_size
    else:
        is_alike = ours == theirs or ours.backend.get_vocab() == theirs.backend.get_vocab()
    if not is_alike:
        raise InputError(f"{folder} has another vocabulary than the model, so it cannot draft")
    return engine


def _require_rollback(engine: Engine, name: str) -> None:
    if STATE in engine.limits.pools:
        raise InputError(
            f"{name} has recurrent layers, whose state cannot take back a wrong draft, so it "
            "cannot speculate"
        )
