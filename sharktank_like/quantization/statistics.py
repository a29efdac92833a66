"""Running statistics of a layer's input. Their size does not depend on the number of tokens."""

import copy

import torch

_SAMPLE_TOKENS = 256
_LONGEST_TOKEN = 8.0
"""In sums, a token counts as at most this many times as long as the median one.

Attention sinks are up to thousands of times longer, and would decide everything by themselves.
"""
_GUIDED_POWER = 0.7


def tempering(lengths: torch.Tensor, power: float) -> torch.Tensor:
    """What takes each length to a lower power, so that a few tokens do not make up a whole sum."""
    return torch.where(lengths > 0, lengths ** (power - 1), 0)


def sink_factors(x: torch.Tensor) -> torch.Tensor:
    """A column of what shortens each token that is too long."""
    lengths = x.norm(dim=1, keepdim=True)
    limit = _LONGEST_TOKEN * lengths.median()
    return torch.where((lengths > limit) & (limit > 0), limit / lengths, 1)


class Reservoir:
    """Some of the tokens that it is shown, drawn evenly."""

    def __init__(self, size: int, width: int, device: torch.device) -> None:
        self.tokens, self._size = torch.zeros(0, width, device=device), size
        self._lots, self._generator = torch.zeros(0), torch.Generator().manual_seed(0)

    def add(self, x: torch.Tensor) -> None:
        lots = torch.cat([self._lots, torch.rand(len(x), generator=self._generator)])
        drawn = lots.argsort(stable=True)[: self._size]
        self._lots, self.tokens = lots[drawn], torch.cat([self.tokens, x])[drawn.to(x.device)]


class Statistics:
    def __init__(self, width: int, device: torch.device, *, gram: bool, drift: bool) -> None:
        self.count = 0
        self.amax = torch.zeros(width, device=device)
        self.squares = torch.zeros(width, device=device)
        self.gram = torch.zeros(width, width, device=device) if gram else None
        """XᵀX."""
        self.drift = torch.zeros(width, width, device=device) if drift else None
        """(F - X)ᵀX, where F is what the float model has in place of X."""
        self._reservoir = Reservoir(_SAMPLE_TOKENS, width, device)
        self.sample = self._reservoir.tokens

    @staticmethod
    def bytes_for(width: int, *, gram: bool) -> int:
        """About what one without `drift` holds."""
        return torch.float32.itemsize * width * (_SAMPLE_TOKENS + (width if gram else 0))

    def add(
        self,
        x: torch.Tensor,
        in_float_model: torch.Tensor | None = None,
        importance: torch.Tensor | None = None,
    ) -> None:
        """The first two are [tokens, width]. In sums, `importance` weighs each token."""
        if len(x) == 0:
            return
        self.count += len(x)
        self.amax = torch.maximum(self.amax, x.abs().amax(0))
        self._reservoir.add(x)
        self.sample = self._reservoir.tokens
        if importance is None:
            weights = sink_factors(x)
        else:
            weights = (importance * tempering(importance * x.norm(dim=1), _GUIDED_POWER))[:, None]
        weighted = x * weights
        self.squares += weighted.square().sum(0)
        if self.gram is not None:
            self.gram.addmm_(weighted.T, weighted)
        if self.drift is not None and in_float_model is not None:
            self.drift.addmm_((in_float_model - x).mul_(weights).T, weighted)

    def divided_by(self, factors: torch.Tensor) -> "Statistics":
        """The statistics of `x / factors`."""
        result = copy.copy(self)
        result.amax, result.sample = self.amax / factors, self.sample / factors
        result.squares = self.squares / factors.square()
        result.gram, result.drift = (
            None if sums is None else (sums / factors).div_(factors[:, None])
            for sums in (self.gram, self.drift)
        )
        return result
