"""The local comparison: eager takes each step from the compiled code's own input."""

from dataclasses import dataclass

import torch

from sharktank_like.models.forward import ROUTER, SCORES
from sharktank_like.models.step import Tap
from sharktank_like.ops.paging import Batch, LayerCache, LayerState
from sharktank_like.runtime.calls import PADDING_PAGE
from sharktank_like.support.errors import InputError
from sharktank_like.validation.observation import Observation
from sharktank_like.validation.report import Check, Findings
from sharktank_like.validation.tolerances import cache_error, tolerance_for, worst_error


@dataclass(frozen=True)
class LocalComparison:
    findings: Findings
    observation: Observation
    entry: str
    batch: Batch | None
    operand_dtype: torch.dtype = torch.float32
    """What the compiled products round their operands to, which on a GPU may be 16 bits."""

    def tap(self, stage: str, prefix: str = "") -> Tap:
        """Checks each of eager's results, and hands it the compiled one to go on with."""

        def compare(name: str, eager: torch.Tensor) -> torch.Tensor:
            pieces = self.observation.pieces(prefix + name)
            if not pieces:  # a step that only the reference has; the next tap shows it
                return eager
            compiled = self.observation.tap(prefix + name)
            if compiled.shape != eager.shape:
                raise InputError(
                    f"the reference is another model: its {prefix}{name} is {eager.shape[-1]} "
                    f"wide, and the bundle's is {compiled.shape[-1]}"
                )
            self.check(stage, name, compiled, eager)
            for position, piece in pieces[:-1]:  # where ranks hold copies, each must be right
                copy = compiled.slice_scatter(piece, -1, position, position + piece.shape[-1])
                self.check(stage, name, copy, eager)
            return compiled

        return compare

    def routing_tap(self, prefix: str) -> Tap:
        """Hands eager only the routers' scores, where a near tie would pick another expert."""

        def follow(name: str, eager: torch.Tensor) -> torch.Tensor:
            is_shared = name in (ROUTER, SCORES) and self.observation.pieces(prefix + name)
            return self.observation.tap(prefix + name) if is_shared else eager

        return follow

    def check(self, stage: str, name: str, compiled: torch.Tensor, eager: torch.Tensor) -> None:
        live = ... if self.batch is None else self.batch.live(eager.shape[1])
        error = worst_error(compiled[live], eager[live])
        tolerance = max(tolerance_for(eager.dtype), tolerance_for(self.operand_dtype))
        self.findings.add(Check(stage, name, self.entry, error, tolerance))

    def check_cache(self, stage: str, block: int, eager: LayerCache | LayerState) -> None:
        """`eager` is a cache of that one block."""
        parts = eager.geometry.parts(eager.pages, 0)
        used, tolerance = slice(PADDING_PAGE + 1, None), tolerance_for(eager.pages.dtype)
        for heads, compiled in self.observation.caches(block):
            own = [part.narrow(1, heads.start, heads.count).flatten(1).float() for part in parts]
            if (compiled.dtype, eager.pages.dtype) == (torch.float8_e4m3fnuz, torch.float8_e4m3fn):
                compiled = compiled.float() * 2
            error = cache_error(compiled[used], torch.cat(own, 1)[used])
            self.findings.add(Check(stage, "cache", self.entry, error, tolerance))
