"""What differs between processors, beside their instructions."""

from dataclasses import dataclass

from sharktank_like.ops.kernels.cpu.memory import INTO_L2, READ_ONCE
from sharktank_like.ops.registry import Target


@dataclass(frozen=True)
class Reading:
    """How a core reads weights fastest."""

    streams: int = 8
    """At most so many places at once."""
    bytes_ahead: int = 1536
    """In each stream."""
    locality: int = INTO_L2


_READINGS = {"cpu:znver5": Reading(streams=1, bytes_ahead=8192, locality=READ_ONCE)}


def reading_of(target: Target) -> Reading:
    return _READINGS.get(target.name, Reading())


def register_tile(target: Target) -> tuple[int, int]:
    """The (lanes, rows) of f32 sums that fit the vector registers, with room for the operands."""
    return (32, 8) if "avx512f" in target.features else (16, 6)


def most_streamed_rows(target: Target) -> int:
    """Up to so many rows, a product uses each weight as it arrives."""
    return 8 if "avx512f" in target.features else 2
