"""Runs a bundle's kernels on this CPU, in Triton's interpreter, on memory that IREE holds.

The interpreter normally needs TRITON_INTERPRET set before Triton is imported, which would stop this
process from compiling. So `running` switches it on only for a while. It also mends the
interpreter's casts and products of fp8 and bf16, which are wrong, and checks each access against
its tensor.
"""

import ctypes
import functools
import itertools
import linecache
import math
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from sharktank_like.ops.emit.specialization import KernelSources, Pointer
from sharktank_like.ops.kernels.triton.replay import Recorder, Recording

_NARROW_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
}
_FP4_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.array([(low, high) for high in _FP4_VALUES for low in _FP4_VALUES])
_UNWRITTEN = 0xFF  # NaN in every float type, so that a launch which leaves a gap shows
_BUILDER = interpreter.interpreter_builder
_numpy_type = functools.cache(interpreter._get_np_dtype)
_RECORDER = Recorder(_BUILDER)
_ONE_AT_A_TIME = threading.RLock()


class StrayAccessError(Exception):
    """A kernel read or wrote outside the tensor that it was given."""


class Interpreter:
    def __init__(self, sources: KernelSources) -> None:
        self.kernels = sources.kernels
        name, text = f"<kernels {zlib.crc32(sources.source.encode()):08x}>", sources.source
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)  # Triton reads it
        self._functions: dict[str, Any] = {"__name__": "kernels"}
        exec(compile(text, name, "exec", dont_inherit=True), self._functions)

    def launch(
        self, name: str, grid: Sequence[int], addresses: Sequence[int], scalars: Sequence[int]
    ) -> None:
        """Takes what a GPU's driver would. Call it inside `running`."""
        kernel = self.kernels[name]
        own = dict(zip(kernel.scalars, scalars, strict=False))
        arguments = kernel.constants | {
            key: tl.tensor(TensorHandle(np.array([value], np.int32), tl.int32), tl.int32)
            for key, value in own.items()
        }
        for pointer, address in zip(kernel.pointers, addresses, strict=True):
            size = pointer.fixed_bytes * math.prod(scalars[number] for number in pointer.sizes)
            if pointer.role == "optional" and not own["keep"]:
                size = 0
            if pointer.role in ("output", "optional"):
                ctypes.memset(address, _UNWRITTEN, size)
            arguments[pointer.name] = _pointer_to(pointer, address, size)
        function = _interpreted(self._functions[kernel.function].fn)
        handles = [value.handle for value in arguments.values() if isinstance(value, tl.tensor)]
        program, recordings = functools.partial(function, **arguments), list[Recording]()
        _BUILDER.set_grid_dim(*grid)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # numpy, on NaN
            for index in itertools.product(*map(range, grid)):
                _BUILDER.set_grid_idx(*index)
                _RECORDER.run(program, handles, recordings)


@contextmanager
def running() -> Iterator[None]:
    """Triton cannot compile meanwhile."""

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return _interpreted(function.fn)(*args, **kwargs)

    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(threadpool_limits(1))  # on tiles, threads only wait for one another
        stack.enter_context(_RECORDER.as_builder())
        for sees_the_language in (call, tl.standard.zeros.fn):  # as `tl`, and as `tl.core`
            stack.callback(interpreter._patch_lang(sees_the_language).restore)
        stack.enter_context(mock.patch.object(JITFunction, "__call__", call))
        # A type stands for itself here. Older interpreters' lists of them lack fnuz.
        stack.enter_context(mock.patch.object(tl.dtype, "to_ir", lambda kind, builder: kind))
        options = replace(_BUILDER.options, sanitize_overflow=False)
        stack.enter_context(
            mock.patch.multiple(_BUILDER, create=True, options=options, **_REPLACEMENTS)
        )
        stack.enter_context(_RECORDER.catching_the_rest())
        yield


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


class _Memory:
    """A tensor. In here, a pointer's value is an index into it."""

    def __init__(self, pointer: Pointer, address: int, size: int, dtype: Any) -> None:
        self.name, self.is_writable = pointer.name, pointer.role != "input"
        self.data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype)
        self.is_updated = pointer.role == "updated"
        self.written = np.zeros(len(self.data) * self.is_updated, bool)

    def read(self, index: NDArray[Any]) -> NDArray[Any]:
        self.check(index, "reads")
        # Programs run in no order, and `replay` counts on this.
        if self.is_writable and (not self.is_updated or self.written.take(index).any()):
            raise StrayAccessError(f"reads its output {self.name}")
        return self.data.take(index)

    def check(self, index: NDArray[Any], verb: str) -> None:
        if index.size and index.view(np.uint64).max() >= len(self.data):
            raise StrayAccessError(f"{verb} outside {self.name}")


def _pointer_to(pointer: Pointer, address: int, size: int) -> Any:
    kind = tl.pointer_type(tl.str_to_ty(pointer.type, None))
    kind.memory = _Memory(pointer, address, size, _numpy_type(kind.element_ty))
    return tl.tensor(TensorHandle(np.zeros(1, np.int64), kind), kind)


def _distinct(data: NDArray[Any]) -> NDArray[Any]:
    """Without the axes that only repeat."""
    return data[tuple(slice(None) if step else slice(1) for step in data.strides)]


def _add_pointer(pointer: Any, offset: Any) -> Any:
    total = _distinct(pointer.data) + _distinct(offset.data)
    shape = pointer.data.shape
    return TensorHandle(
        total if total.shape == shape else np.broadcast_to(total, shape), pointer.dtype
    )


def _load(pointers: Any, mask: Any, other: Any, *_: Any) -> Any:
    memory, index = pointers.dtype.memory, pointers.data
    live = None if mask is None or _distinct(mask.data).all() else mask.data
    if live is None:
        return TensorHandle(memory.read(index), pointers.get_element_ty())
    values = np.full(index.shape, 0 if other is None else other.data, memory.data.dtype)
    values[live] = memory.read(index[live])
    return TensorHandle(values, pointers.get_element_ty())


def _store(pointers: Any, value: Any, mask: Any, *_: Any) -> None:
    memory, live = pointers.dtype.memory, ... if mask is None else mask.data
    if not memory.is_writable:
        raise StrayAccessError(f"writes to its input {memory.name}")
    index = pointers.data[live]
    memory.check(index, "writes")
    memory.data[index] = value.data[live].view(memory.data.dtype)
    if memory.is_updated:
        memory.written[index] = True


@functools.cache
def _values_of(name: str) -> NDArray[np.float16]:
    return np.arange(256, dtype=np.uint8).view(_NARROW_FLOATS[name]).astype(np.float16)


def _numbers(handle: Any, dtype: Any) -> NDArray[Any]:
    """The interpreter keeps fp8 and bf16 as the integers of their bits."""
    data, name = _distinct(handle.data), handle.dtype.scalar.name
    if name == "bf16":
        data = data.view(ml_dtypes.bfloat16).astype(dtype)
    elif name in _NARROW_FLOATS:
        data = _values_of(name).astype(dtype).take(data)
    else:
        data = data.astype(dtype, copy=False)
    return data if data.shape == handle.data.shape else np.broadcast_to(data, handle.data.shape)


def _cast(source: Any, target: Any, *_: Any) -> Any:
    element = target.scalar
    carrier = _numpy_type(element)
    return TensorHandle(
        _numbers(source, _NARROW_FLOATS.get(element.name, carrier)).view(carrier), element
    )


def _dot(a: Any, b: Any, sums: Any, *_: Any) -> Any:
    """Sums of int8 products are exact in f64, which unlike integers goes through BLAS."""
    wide = np.float32 if sums.dtype.scalar.is_floating() else np.float64
    product = (_numbers(a, wide) @ _numbers(b, wide)).astype(sums.data.dtype, copy=False)
    return TensorHandle(product + sums.data, sums.dtype.scalar)


def _dot_scaled(a: Any, a_scales: Any, _: Any, b: Any, b_scales: Any, *rest: Any) -> Any:
    """For e2m1 on both sides, packed along the sum. Older interpreters have none."""
    sums = rest[-1]
    product = _scaled_fp4(a.data, a_scales) @ _scaled_fp4(b.data.T, b_scales).T
    return TensorHandle(product + sums.data, sums.dtype.scalar)


def _scaled_fp4(packed: NDArray[np.uint8], scales: Any) -> NDArray[np.float32]:
    is_e8m0 = scales.dtype.scalar.is_int()
    factors = scales.data.view(ml_dtypes.float8_e8m0fnu if is_e8m0 else ml_dtypes.float8_e4m3fn)
    values = _FP4_PAIRS.take(packed, 0).reshape(*factors.shape, -1)
    return (values * factors.astype(np.float32)[..., None]).reshape(len(packed), -1)


def _splat(result: Any, value: Any) -> Any:
    return TensorHandle(np.broadcast_to(value.data.reshape(()), result.shape), value.dtype.scalar)


def _fma(a: Any, b: Any, c: Any) -> Any:
    """Older interpreters round the product."""
    return TensorHandle(
        (a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )


def _erf(x: Any) -> Any:
    """The interpreter's own calls Python for each element."""
    return TensorHandle(torch.tensor(x.data).erf().numpy(), x.dtype.scalar)


_REPLACEMENTS: dict[str, Any] = {
    "cast_impl": _cast,
    "create_addptr": _add_pointer,
    "create_dot": _dot,
    "create_dot_scaled": _dot_scaled,
    "create_erf": _erf,
    "create_fma": _fma,
    "create_fp_to_fp": _cast,
    "create_load": lambda pointers, *_: _load(pointers, None, None),
    "create_masked_load": _load,
    "create_masked_store": _store,
    "create_splat": _splat,
    "create_store": lambda pointers, value, *_: _store(pointers, value, None),
}
