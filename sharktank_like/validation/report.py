"""What validation found."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from sharktank_like.bundle.quantize_options import BitsRecipe
from sharktank_like.runtime.perplexity_result import Perplexity
from sharktank_like.support.records import added

F32_TOLERANCE = 1e-4
"""Covers summing in another order. A correct step is typically a hundred times closer."""
END_TO_END = "end to end"
AGAINST_EAGER = "logits against eager"
"""The one result whose error is a KL divergence, in nats."""
SUBMODULES, TRACING, OUTPUT_AGAINST_EAGER = "submodules", "tracing", "against the module"
"""Two stages of a torch module, and how its end-to-end results end."""
_MOST_FAILED_ROWS = 12


@dataclass(frozen=True)
class Check:
    stage: str
    """`embedding`, `blk.N`, `head`, `submodules`, `tracing`, `end to end` or `memory`."""
    result: str
    entry: str
    error: float
    tolerance: float
    conclusive: bool = True
    """Whether the tolerance is tight enough that passing shows anything."""
    submodule: str | None = None
    """In a torch module, the one that computes this. The module's own name is empty."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def is_step(self) -> bool:
        """Or else eager was left to itself, and rounding has built up."""
        is_whole = self.result == AGAINST_EAGER or self.result.endswith(OUTPUT_AGAINST_EAGER)
        return not is_whole and self.stage != TRACING

    @property
    def block(self) -> int | None:
        return int(self.stage.removeprefix("blk.")) if self.stage.startswith("blk.") else None


@dataclass(frozen=True)
class Report:
    checks: tuple[Check, ...]
    """In the order of the model."""
    caveats: tuple[str, ...] = ()
    meaning: str = "the compiled module computes what eager torch does"
    """What passing shows."""
    quality: Perplexity | None = added(None)
    """Of a build that quantized: how far it is from its source."""
    recipe: BitsRecipe | None = added(None)

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return not self.failures and (self.quality is None or self.quality.passed)

    @property
    def first_divergent_block(self) -> int | None:
        return next((check.block for check in self.failures if check.block is not None), None)

    @property
    def first_divergent_submodule(self) -> str | None:
        return next((c.submodule for c in self.failures if c.submodule is not None), None)

    def verdict(self) -> str:
        if self.quality is not None and not self.quality.passed:
            return self.quality.verdict()
        if self.passed:
            return f"Passed: {self.meaning}."
        first = self.failures[0]
        if first.result == AGAINST_EAGER:
            return (
                f"FAILED: the predictions of {first.entry} differ by more than rounding explains."
            )
        if first.submodule is not None:
            place = (
                f"the submodule {first.submodule}" if first.submodule else "the module's own code"
            )
            step = first.result.rpartition(" ")[2] if first.is_step else "tracing"
            return f"FAILED: the first to diverge is {place}, at {step} in {first.entry}."
        place = first.stage if first.block is None else f"block {first.block}"
        return f"FAILED: the first to diverge is {place}, at {first.result} in {first.entry}."

    def to_json(self) -> dict[str, Any]:
        checks = [
            asdict(check)
            | {"error": check.error if math.isfinite(check.error) else None, "passed": check.passed}
            for check in self.checks
        ]
        return {
            "passed": self.passed,
            "first_divergent_block": self.first_divergent_block,
            "first_divergent_submodule": self.first_divergent_submodule,
            "caveats": list(self.caveats),
            "checks": checks,
            "quality": self.quality and self.quality.to_json(),
            "recipe": self.recipe and vars(self.recipe),
        }

    def __str__(self) -> str:
        rows = [("stage", "result", "entry", "error", "tolerance", "")]
        for stage, check in self._rows():
            figures = f"{check.error:.1e}", f"{check.tolerance:.1e}"
            rows.append(
                (stage, check.result, check.entry, *figures, "ok" if check.passed else "FAIL")
            )
        failed = [row for row in rows if row[-1] == "FAIL"]
        left_out = failed[_MOST_FAILED_ROWS:]
        rows = [row for row in rows if row not in left_out]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        more = [f"({len(left_out)} more failed)"] if left_out else []
        table = [*lines, *more, ""] if len(rows) > 1 else []
        verdict = replace(self, quality=None).verdict()
        validation = [*table, *self._in_words(), *self.caveats, verdict]
        recipe = [str(self.recipe), ""] if self.recipe else []
        return "\n".join([*recipe, *validation, *self._quality()])

    def _quality(self) -> list[str]:
        if self.quality is None:
            return []
        unjudged = ["Whether that is good enough is not checked; --max-kl sets a limit."]
        heading = "What quantizing has cost, with the source as the baseline:"
        return ["", heading, str(self.quality), *(unjudged if self.quality.max_kl is None else [])]

    def _in_words(self) -> Iterator[str]:
        if self.failures:
            return
        if steps := [check.error for check in self.checks if check.is_step]:
            parts = float(f"{1 / (max(steps) or 1):.2g}")
            how = f"to 1 part in {parts:,.0f}" if max(steps) else "exactly"
            yield f"Given the same input, each step agrees with eager torch {how}."
        whole = [c for c in self.checks if c.stage == END_TO_END and not c.is_step]
        conclusive = [check for check in whole if check.conclusive]
        if conclusive and conclusive[0].result != AGAINST_EAGER:
            check = max(conclusive, key=lambda check: check.error)
            yield (
                f"Its outputs differ from eager's by {check.error:.2g} of their size, "
                f"where rounding explains up to {check.tolerance:.2g}."
            )
        elif conclusive:
            check = min(conclusive, key=lambda check: check.tolerance)
            yield (
                f"Its predictions differ from eager's by a KL divergence of {check.error:.2g}, "
                f"where rounding explains up to {check.tolerance:.2g}."
            )
        elif whole:
            yield "Comparing its predictions is inconclusive: rounding alone moves them too far."

    def _rows(self) -> Iterator[tuple[str, Check]]:
        """Each result that failed. Of a stage or a range of blocks that passed, only the worst."""
        failed_stages = {check.stage for check in self.failures}

        def row_of(check: Check) -> object:
            if check.stage == END_TO_END or check.stage in failed_stages:
                return check.stage, check.result
            return check.stage if check.block is None else "blocks"

        shown = (
            c
            for c in self.checks
            if (c.stage == END_TO_END or c.passed != (c.stage in failed_stages))
            and (c.is_step or not c.passed)
        )
        for _, group in itertools.groupby(shown, row_of):
            checks = list(group)
            first, last = checks[0], checks[-1]
            stage = first.stage if first.stage == last.stage else f"{first.stage}-{last.block}"
            yield stage, max(checks, key=lambda check: check.error / check.tolerance)


class Findings:
    """Collects checks, and keeps the worst of each kind over all calls."""

    def __init__(self) -> None:
        self._worst: dict[tuple[str, str], dict[str, Check]] = {}

    def add(self, check: Check) -> None:
        by_entry = self._worst.setdefault((check.stage, check.result), {})
        if check.entry not in by_entry or check.error > by_entry[check.entry].error:
            by_entry[check.entry] = check

    def add_strays(self, strays: Sequence[str], entry: str) -> None:
        """Accesses outside a tensor, of which none is tolerable."""
        for stray in strays:
            self.add(Check("memory", stray, entry, math.inf, F32_TOLERANCE))

    def report(self, *caveats: str) -> Report:
        return Report(tuple(c for checks in self._worst.values() for c in checks.values()), caveats)
