"""How attention tells positions apart: by rotary embeddings, or by ALiBi."""

import functools
import math
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_HEADS, require_at_most
from sharktank_like.support.records import added


@dataclass(frozen=True)
class Rotary:
    base: float = 10000.0
    divisors: tuple[float, ...] | None = None
    """Slows each frequency down. Linear, Llama 3 and YaRN scaling all come to this."""
    width: int | None = None
    """How many channels are rotated, from the start of each head. By default all are."""
    magnitude: float = 1.0
    """Multiplies the channels that are rotated."""
    long_divisors: tuple[float, ...] | None = added(None)
    """LongRoPE's: they replace `divisors` in a context past the decoder's `short_context`."""

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        return _frequencies(self, self.width or head_dim)

    def check(self, head_dim: int) -> None:
        width = head_dim if self.width is None else self.width
        if not 2 <= width <= head_dim or width % 2:
            raise InputError(
                f"rotary positions need an even number of a head's {head_dim} channels, not {width}"
            )
        tables = [each for each in (self.divisors, self.long_divisors) if each is not None]
        for table in (table for table in tables if len(table) != width // 2):
            raise InputError(f"{len(table)} rotary factors do not fit {width} channels")
        numbers = (self.base, self.magnitude, *(n for table in tables for n in table))
        if not all(0 < n < math.inf for n in numbers):
            raise InputError("the rotary base and scaling factors must be positive and finite")


@functools.cache
def _frequencies(rotary: Rotary, dim: int) -> tuple[float, ...]:
    # In f32, as the models were trained: far into a context, the rounding shows.
    with _disable_current_modes():  # under torch.export, tensors would have no values
        speeds = 1 / rotary.base ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        return tuple((speeds / torch.tensor(rotary.divisors or 1.0)).tolist())


def alibi_slopes(head_count: int, factor: float = 1.0) -> tuple[float, ...]:
    """A geometric series down to 2⁻⁸. Heads beyond a power of two fill the gaps in it."""
    require_at_most(head_count, MOST_HEADS, "the number of attention heads")
    whole = 2 ** (head_count.bit_length() - 1)
    steps = [*range(1, whole + 1), *(gap + 0.5 for gap in range(head_count - whole))]
    return tuple(factor * 2 ** (-8 * step / whole) for step in steps)
