"""Attention's mask and temperature, and the scales of a cache that holds codes."""

from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.emit.executables import Executable
from sharktank_like.ops.emit.mlir import Operand, Value
from sharktank_like.ops.kernels.shared.elements import nearest_code
from sharktank_like.ops.paging import LayerCache


def first_key(position: Value, window: int | None, chunk: int | None) -> Value:
    """The earliest that the mask leaves to a query."""
    first = position.code.index(0) if chunk is None else position - position % chunk
    return first if window is None else first.at_least(position - (window - 1))


def temperature_factor(position: Value, temperature: Temperature | None) -> Operand:
    if temperature is None:
        return 1
    periods = (position + temperature.offset) // temperature.period
    return (periods + 1).to("i32").to("f32").math("log") * temperature.strength + 1


def cache_scale(code: Executable, cache: LayerCache, part: int, head: Value) -> Operand:
    """What multiplies a stored element."""
    if not cache.quantizers:
        return 1
    quantizer = cache.quantizers[part]
    scale = code.item(code.trace.scale_parameter(quantizer), head % quantizer.scale_count)
    return scale * 2 if cache.is_halved else scale


def to_cache(code: Executable, x: Value, cache: LayerCache, part: int, head: Value) -> Value:
    if not cache.quantizers:
        return x
    x, dtype = x / cache_scale(code, cache, part, head), cache.quantizers[part].dtype
    return nearest_code(x * 2, dtype) * 0.5 if cache.is_halved else nearest_code(x, dtype)
