"""Compares the compiled module's predictions with those of an eager run that is left to itself."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from sharktank_like.validation.divergence import Array, divergences, is_conclusive, limit_for
from sharktank_like.validation.outcomes import Outcome
from sharktank_like.validation.replay import EagerLogits
from sharktank_like.validation.report import AGAINST_EAGER, END_TO_END, Check
from sharktank_like.validation.self_check import RecordedCall, live_rows


class EndToEnd:
    def __init__(self, outcomes: Sequence[Outcome], eager: EagerLogits) -> None:
        self._outcomes, self._eager = outcomes, eager
        self._expected = self._by_entry(eager.as_compiled)

    def checks(self) -> list[Check]:
        # An entry that returns only its top logits was compared with its probe, which has all.
        compiled = self._by_entry(
            [o.shipped[0] if len(o.shipped) == 1 else o.probe.logits() for o in self._outcomes]
        )
        checks = []
        for entry, limit in self._limits(self._eager.unrounded).items():
            expected = self._expected[entry]
            nats = float(divergences(expected, compiled[entry]).mean())
            of_zeros = float(divergences(expected, np.zeros_like(expected)).mean())
            checks.append(
                Check(END_TO_END, AGAINST_EAGER, entry, nats, limit, is_conclusive(limit, of_zeros))
            )
        return checks

    def limits_elsewhere(self) -> dict[str, float]:
        """On another device, an MoE's near ties may go to other experts."""
        here, free = self._limits(self._eager.unrounded), self._limits(self._eager.freely_routed)
        return {entry: max(here[entry], free[entry]) for entry in here}

    def recorded_calls(self) -> tuple[RecordedCall, ...]:
        pairs = zip(self._outcomes, self._eager.as_compiled, strict=True)
        return tuple(RecordedCall.of(o.call, live_rows(o.call, x.numpy())) for o, x in pairs)

    def _limits(self, unrounded: Sequence[torch.Tensor]) -> dict[str, float]:
        """The further rows of a larger batch are random tokens, whose noise excuses no other."""
        exact = self._by_entry(unrounded)
        noise = {entry: divergences(exact[entry], rows) for entry, rows in self._expected.items()}
        sizes = {outcome.call.entry: len(outcome.call.tokens) for outcome in self._outcomes}
        limits = {}
        for entry, rows in self._expected.items():
            no_larger = [noise[other] for other in noise if sizes[other] <= sizes[entry]]
            limits[entry] = limit_for(rows, np.concatenate(no_larger))
        return limits

    def _by_entry(self, logits: Sequence[torch.Tensor]) -> dict[str, Array]:
        rows = defaultdict(list)
        for outcome, own in zip(self._outcomes, logits, strict=True):
            rows[outcome.call.entry].append(live_rows(outcome.call, own.numpy()))
        return {entry: np.concatenate(parts) for entry, parts in rows.items()}
