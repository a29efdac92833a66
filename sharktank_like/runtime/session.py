"""One module of a bundle, loaded into IREE's runtime."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np

from sharktank_like.bundle.manifest import DeviceCache, Port, Stage
from sharktank_like.bundle.pools import Pool, dtype_of
from sharktank_like.runtime.calls import Call, PageCounts, count_in
from sharktank_like.runtime.drivers import CPU_DRIVERS, Devices, open_devices
from sharktank_like.runtime.forks import never_free_in_children
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.memory import describe_cache, memory_for, require_host_memory
from sharktank_like.runtime.transfers import TYPES, Array, PinnedTransfers, Transfers
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import utf8_name


class Program:
    """Any module, with its parameters by scope. It takes and gives IREE's buffer views."""

    def __init__(self, vmfb: Path, parameters: dict[str, Any], devices: Devices) -> None:
        self._opened, self._vmfb = open_devices(devices), vmfb
        self.devices, self.is_on_cpu = self._opened.devices, devices.driver in CPU_DRIVERS
        kind = PinnedTransfers if devices.is_remote else Transfers
        self.transfers = [kind(device) for device in self.devices]
        self._lock = threading.RLock()  # a VM context runs one call at a time
        never_free_in_children(self)
        with self.in_use("load"):
            instance = rt.VmInstance()
            self._module = rt.VmModule.copy_buffer(instance, vmfb.read_bytes())
            providers = [index.create_provider(scope=scope) for scope, index in parameters.items()]
            modules = [
                rt.create_io_parameters_module(instance, *providers),
                rt.create_hal_module(instance, devices=self.devices),
                self._module,
            ]
            self._context = rt.VmContext(instance, modules=modules)
        self._function = functools.cache(self._module.lookup_function)

    @contextmanager
    def in_use(self, verb: str = "run") -> Iterator[None]:
        """Goes around all work with the devices, from any thread."""
        with native_code(), self._lock, self._opened.current():
            try:
                yield
            except InputError:
                raise
            except (RuntimeError, ValueError) as error:
                raise InputError(f"IREE cannot {verb} {self._vmfb} ({error})") from None

    def invoke(self, name: str, views: Sequence[Any]) -> list[Any]:
        with self._opened.calling():
            return self._invoke(name, views)

    def _invoke(self, name: str, views: Sequence[Any]) -> list[Any]:
        arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(1)
        for view in views:
            arguments.push_ref(view)
        self._context.invoke(self._function(name), arguments, results)
        return [results.get_as_object(number, rt.HalBufferView) for number in range(len(results))]

    @contextmanager
    def queue(self) -> Iterator[Callable[[str, Sequence[Any]], list[Any]]]:
        """Gives an `invoke` that does not wait. The calls run in order, once all are made."""
        timeline = self.devices[0].create_semaphore(0)
        fences = [rt.HalFence.create_at(timeline, 1)]

        def add(name: str, views: Sequence[Any]) -> list[Any]:
            done = rt.HalFence.create_at(timeline, len(fences) + 1)
            results = self._invoke(f"{name}$async", [*views, fences[-1], done])
            fences.append(done)
            return results

        with self._opened.calling():
            try:
                yield add
            finally:
                fences[0].signal()
                fences[-1].wait()


class _Caches(list[Any]):
    """Unlike a plain list, it can be referred to weakly."""


class Session:
    """A stage of a language model."""

    def __init__(self, stage: Stage, program: Program, cache_dtype: str) -> None:
        self.stage, self.program, self._cache_dtype = stage, program, cache_dtype

    def new_caches(self, page_counts: PageCounts) -> list[Any]:
        """One per device and pool, left as they are found: slots are written before being read."""
        return self.grow_caches([None] * len(self.stage.caches), page_counts)

    def grow_caches(self, caches: Sequence[Any], page_counts: PageCounts) -> list[Any]:
        grown = _Caches()
        never_free_in_children(grown)
        with self.program.in_use("allocate the cache of"):
            for old, (rank, record) in zip(caches, self.stage.caches, strict=True):
                count = count_in(record.piece.pool, page_counts)
                is_enough = old is not None and old.shape[0] == count
                grown.append(old if is_enough else self._allocate(rank, record, count, old))
        return grown

    def copy_page(self, caches: Sequence[Any], pool: Pool, source: int, target: int) -> None:
        with self.program.in_use():
            for view, (rank, record) in zip(caches, self.stage.caches, strict=True):
                if record.piece.pool == pool:
                    self.program.transfers[rank].copy_row(view, source, target)

    def _allocate(self, rank: int, record: DeviceCache, page_count: int, old: Any) -> Any:
        element_type, carrier = TYPES[dtype_of(record.piece.pool, self._cache_dtype)]
        own, shape = self.program.transfers[rank], [page_count, record.page_elements]
        size = page_count * record.page_elements * np.dtype(carrier).itemsize
        with memory_for(describe_cache(size)):
            new = rt.HalBufferView(own.allocate_lasting(size), shape, element_type)
        if old is not None:
            if self.program.is_on_cpu:
                require_host_memory(describe_cache(size), old.byte_length)
            own.copy_on_device(old, new)
        return new

    def run(
        self, call: Call, first: Array, caches: Sequence[Any], *, best_only: bool = False
    ) -> list[Array]:
        """`first` is the tokens, or what the stage before this one returned.

        With `best_only`, a module that can pick the best logit returns just that and its index.
        """
        entries, program, transfers = self.stage.entries, self.program, self.program.transfers[0]
        ports = entries[call.entry].arguments[: -len(caches)]
        last = final_entry(self.stage, call, best_only)
        given = call.arguments
        arrays = [first, *(given[port.name] for port in ports[1:])]
        with program.in_use(), memory_for("the model's activations"):
            views = program.invoke(call.entry, [*transfers.upload(arrays, _dtypes(ports)), *caches])
            if last != call.entry:
                views = program.invoke(last, views)
            return transfers.download(views, _dtypes(entries[last].results))

    def run_ahead(self, call: Call, caches: Sequence[Any]) -> list[Array]:
        """Queues all the steps at once, each on the tokens that the one before is yet to pick.

        Between two calls, the weights push Python and IREE out of the processor's caches, so they
        take several times as long as they do in a row.
        """
        program, transfers, size = self.program, self.program.transfers[0], len(call.tokens)
        names = [port.name for port in self.stage.entries[call.entry].arguments[: -len(caches)]]
        ends = call.seq_lens + np.arange(1, call.steps)[:, None] * call.new_tokens
        logits, picked, int64 = [], [], TYPES["int64"][0]
        with program.in_use(), memory_for("the model's activations"):
            arrays = [*(call.arguments[name] for name in names), *ends]
            uploaded = transfers.upload(arrays, ["int64"] * len(arrays))
            views = dict(zip(names, uploaded, strict=False))
            with program.queue() as queue:
                for next_ends in [*uploaded[len(names) :], None]:
                    logits += queue(call.entry, [*views.values(), *caches])
                    picked += queue(call.pick_entry, logits[-1:])
                    views["tokens"] = rt.HalBufferView(picked[-1].get_buffer(), [size, 1], int64)
                    views["start_positions"], views["seq_lens"] = views["seq_lens"], next_ends
            ids = np.concatenate([_mapped(view, np.int64) for view in picked], 1)
            rows = np.arange(size)
            best = [_mapped(x, np.float32)[rows, :, ids[:, n, 0]] for n, x in enumerate(logits)]
        return [np.stack(best, 1), ids]


def final_entry(stage: Stage, call: Call, best_only: bool) -> str:
    """The one whose results a call returns."""
    greedy = f"greedy_bs{len(call.tokens)}"
    return greedy if best_only and greedy in stage.entries else call.entry


def load_archive(path: Path) -> Any:
    index = rt.ParameterIndex()
    with utf8_name(path) as name:
        index.load(name)
    return index


def empty_array(port: Port, length: int) -> Array:
    """Room for a tensor whose only free size is the number of tokens in a row."""
    shape = [length if isinstance(size, str) else size for size in port.shape]
    return np.empty(shape, TYPES[port.dtype][1])


def _mapped(view: Any, dtype: type) -> Array:
    """Of a CPU's result, without a copy."""
    array: Array = view.get_buffer().map().asarray(view.shape, np.dtype(dtype))
    return array


def _dtypes(ports: Sequence[Port]) -> list[str]:
    return [port.dtype for port in ports]
