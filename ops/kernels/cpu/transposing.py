"""Reads and writes the columns of some rows as vectors, which have a lane for each row."""

from collections.abc import Iterator, Sequence

from sharktank_like.ops.emit.mlir import Code, Size, Value
from sharktank_like.ops.kernels.cpu.memory import Memory

_QUAD = 4  # every processor shuffles fastest within 128 bits


def column_groups(code: Code, width: Size) -> Iterator[tuple[Value, int]]:
    """Covers `width` with (start, count): a loop over fours, then one over single columns."""
    whole = width - width % _QUAD
    for start in code.range(0, whole, _QUAD):
        yield start, _QUAD
    for start in code.range(whole, width):
        yield start, 1


def load_columns(rows: Sequence[Memory], start: Value, count: int) -> list[Value]:
    pieces = [row.load(start, count) for row in rows]
    return _transposed([_joined(pieces[first::count]) for first in range(count)])


def store_columns(rows: Sequence[Memory], start: Value, columns: Sequence[Value]) -> None:
    count, vectors = len(columns), _transposed(columns)
    for number, row in enumerate(rows):
        vector, first = vectors[number % count], number - number % count
        row.store(start, vector.shuffled(vector, range(first, first + count)))


def _joined(pieces: Sequence[Value]) -> Value:
    half = len(pieces) // 2
    return _joined(pieces[:half]).joined(_joined(pieces[half:])) if half else pieces[0]


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Takes each four lanes of four vectors as a matrix. A single vector stays as it is."""
    if len(vectors) == 1:
        return list(vectors)
    a, b, c, d = vectors
    for _ in range(2):
        a, b, c, d = *_interleaved(a, c), *_interleaved(b, d)
    return [a, b, c, d]


def _interleaved(a: Value, b: Value) -> tuple[Value, Value]:
    pairs = [quad + lane for quad in range(0, a.lanes, _QUAD) for lane in (0, 1)]
    low = [lane + other for lane in pairs for other in (0, a.lanes)]
    return a.shuffled(b, low), a.shuffled(b, [lane + 2 for lane in low])
