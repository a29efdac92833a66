"""A norm's options."""

from dataclasses import dataclass

import torch

from sharktank_like.models.scope import Scope
from sharktank_like.models.step import Step
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Norm:
    epsilon: float = 1e-5
    centred: bool = False
    """Whether the mean is taken off first, which makes this a layer norm."""

    def __call__(self, x: torch.Tensor, theta: Theta, step: Step, name: str) -> torch.Tensor:
        return Scope(theta, step).norm(x, self, name)
