"""Products on x86's instruction for pairs of bfloat16, where both sides are bfloat16 or fp8.

Every fp8 code is a bfloat16 exactly, and the instruction sums in f32. So it loses nothing against
the float path, which other processors take, and does twice the work in a cycle.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from sharktank_like.ops.emit.mlir import Size, Value
from sharktank_like.ops.emit.tracing import Symbol, Trace
from sharktank_like.ops.kernels.cpu.arithmetic import Arithmetic, Fields, InputOrder, Sums
from sharktank_like.ops.kernels.cpu.dispatch import CpuDispatch, per_row
from sharktank_like.ops.kernels.cpu.panels import QUAD, Panels, Strip, as_panels, is_dense, rows_of
from sharktank_like.ops.kernels.cpu.processors import reading_of, register_tile
from sharktank_like.ops.kernels.cpu.rounding import scale_of_row
from sharktank_like.ops.kernels.cpu.x86 import instruction
from sharktank_like.ops.kernels.shared.channels import PANEL, Channels, pad_columns, round_up
from sharktank_like.ops.kernels.shared.elements import SHRINKAGE, nearest_code
from sharktank_like.ops.registry import Target
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import Quantizer
from sharktank_like.types.tensors import InferenceTensor

# Only AMD has the last, and the gain was measured there.
_FEATURES = ("avx512bf16", "avx512vbmi", "sse4a")
_SIGN = 0x80


def has_pair_instruction(target: Target) -> bool:
    return all(feature in target.features for feature in _FEATURES)


def has_pair_product(target: Target, weight: InferenceTensor, quantizer: Quantizer) -> bool:
    """Export rounds inputs to bfloat16 only where each of the weights is one."""
    size = 2 if quantizer.dtype == torch.bfloat16 else 1
    return is_dense(weight) and weight.dtype.itemsize == size and has_pair_instruction(target)


class PairPanels(Panels):
    """16-bit weights as the instruction takes them: two neighbouring columns in a word."""

    COLUMNS_PER_ROW = 2 * QUAD

    def __init__(self, trace: Trace, weights: Sequence[InferenceTensor]) -> None:
        self.channels = Channels.of(weights)
        self.depth = round_up(weights[0].shape[-1], self.COLUMNS_PER_ROW)
        self._streams = reading_of(trace.target).streams
        self.codes = trace.parameter("pairs", self._pack, *weights)

    def pair(self, strip: Strip, row: Value, number: int) -> Value:
        return strip.reading(self.codes, row, number).load_raw(0, strip.lanes)

    def _pack(self, *weights: InferenceTensor) -> Plane:
        def words(weight: InferenceTensor) -> torch.Tensor:
            values = next(iter(weight.planes.values())).load().bfloat16()
            return pad_columns(values, self.depth).contiguous().view(torch.int32)

        sizes = self.depth // 2, torch.int32, self.COLUMNS_PER_ROW // 2, self._streams
        return as_panels(self.channels, weights, words, *sizes)


class PairArithmetic(Arithmetic):
    """A field holds two neighbouring columns, the first in its low half."""

    def __init__(self, panels: Panels, quantizer: Quantizer, amax: Symbol | None) -> None:
        self.panels, self._quantizer, self._amax = panels, quantizer, amax
        _, self.most_rows = register_tile(panels.codes.trace.target)
        self.columns_per_step = panels.depth // rows_of(panels.codes)
        self.fields_per_step = self.columns_per_step // 2
        self.decodes = not isinstance(panels, PairPanels)

    def take_input(self, order: InputOrder) -> None:
        """As pairs of codes, and each row's scale."""
        x, self._pairs = order.x, order.new(torch.int32, 2)
        self._scales = x.trace.new((*x.shape[:-1], 1), torch.float32)
        with per_row(x.trace, "to_pairs", x) as (code, row):
            scale = scale_of_row(code, x, row, self._quantizer, self._amax)
            code.write(self._scales).store(row, scale)
            for k, lanes in code.chunks(x.width, PANEL):
                values = code.read(x).row(row).load(k, lanes)
                codes = nearest_code(values / scale, self._quantizer.dtype)
                pairs = (codes.view("i32") >> 16).to("i16").view("i32")
                code.write(self._pairs).store_raw((order.origin(code, row, k) + k) // 2, pairs)

    def steps(self, strip: Strip, start: Size, stop: Size) -> Iterator[tuple[Value, Fields]]:
        panels, unit = self.panels, self.columns_per_step
        for row in strip.code.range(start // unit, stop // unit):
            if isinstance(panels, PairPanels):
                yield row * unit, functools.partial(panels.pair, strip, row)
            else:
                yield row * unit, functools.partial(_pair_of_fp8, strip, panels.codes, row)

    def add(self, code: CpuDispatch, k: Value, fields: Fields, sums: Sums) -> None:
        for number in range(self.fields_per_step):
            weights = fields(number).view("i32")
            for origin, total in sums.items():
                inputs = code.read(self._pairs).load_raw(origin // 2 + k // 2 + number)
                inputs = inputs.broadcast(total.lanes)
                total.set(instruction("vdpbf16ps", "f32", total, weights, inputs))

    def result(self, code: CpuDispatch, row: Size, total: Value) -> Value:
        return total * code.read(self._scales).load(row)


def _pair_of_fp8(strip: Strip, stored: Symbol, row: Value, number: int) -> Value:
    """Looks up each byte of a bfloat16 by the code's magnitude, and then puts them in order."""
    first, second = (strip.reading(stored, row, 2 * number + n).load_raw(0, PANEL) for n in (0, 1))
    codes = first.joined(second)
    magnitudes = torch.arange(_SIGN, dtype=torch.uint8).view(stored.dtype).float()
    widened = (magnitudes / SHRINKAGE.get(stored.dtype, 1)).bfloat16()
    tables = widened.view(torch.int8).view(-1, 2).T.tolist()
    low, high = (_look_up(table, codes) for table in tables)
    order = [lane + PANEL * part for lane in range(PANEL) for part in (0, 2, 1, 3)]
    return low.shuffled(high | (codes & -_SIGN), order).view("i32")


def _look_up(table: Sequence[int], codes: Value) -> Value:
    """The instruction reads 7 bits of each code, and takes its table in two registers."""
    first, second = codes.code.vector(table, "i8").halves()
    return instruction("avx512.vpermi2var.qi.512", "i8", first, codes, second)
