"""A module in the making: its functions, its entries and the parameters that they load."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from sharktank_like.bundle.manifest import (
    MODULE_NAME,
    Extent,
    KernelChoice,
    MachineCode,
    Probe,
    Signature,
    TapPiece,
)
from sharktank_like.export.arenas import Arenas
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.functions import Body, Function, Inputs, Outputs, structure_of, types_of
from sharktank_like.export.outlining import OutlinedBlock
from sharktank_like.ops.emit.mlir import quoted
from sharktank_like.ops.emit.specialization import KernelSources
from sharktank_like.ops.emit.tracing import Buffer, Library, Recipe, Symbol, Trace
from sharktank_like.ops.kernels import cpu, gpu  # noqa: F401 (registers the kernels)
from sharktank_like.ops.kernels.triton.chips import CHIPS
from sharktank_like.ops.registry import Kernel, Target
from sharktank_like.support import irpa
from sharktank_like.support.outputs import replacing
from sharktank_like.support.reporting import notice
from sharktank_like.types.dtypes import dtype_name
from sharktank_like.types.planes import Plane
from sharktank_like.types.theta import Theta


class Tapped(NamedTuple):
    name: str
    symbol: Symbol
    rank: int = 0
    position: int = 0


class ModuleBuilder:
    """Whatever is a sequence here has one item per rank."""

    def __init__(
        self, target: Target, thetas: Sequence[Theta], scopes: Sequence[str], page_stride: int
    ) -> None:
        self.library = Library(target, len(thetas), page_stride)
        self.signatures: dict[str, Signature] = {}
        self.probes: dict[str, Probe] = {}
        self.callers: dict[Function, set[str]] = defaultdict(set)
        self._thetas, self._scopes = thetas, scopes
        self._structures: dict[str, Hashable] = {}
        self._functions: dict[str, dict[Hashable, Function]] = defaultdict(dict)
        self._outlined: dict[tuple[Function, bool], OutlinedBlock] = {}
        self._arenas: dict[Hashable, list[Arenas]] = {}
        self._planes: list[dict[str, Plane]] = [{} for _ in thetas]
        self._texts: dict[str, str] = {}

    def call(
        self,
        entry: EntryPoint,
        name: str,
        key: Hashable,
        body: Body,
        inputs: Sequence[Inputs],
        node: str = "",
        *,
        like_blocks: Hashable = None,
        outlined: bool = False,
    ) -> list[Outputs]:
        """Calls `body` on the subtree at `node`, tracing it only if nothing like it was traced.

        `key` must tell apart bodies of one `name` that behave differently. With inputs for just
        the first rank, only that one takes part. Blocks with an equal `like_blocks` keep their
        weights in arenas, which being `outlined` needs.
        """
        thetas = [theta(node) if node else theta for theta in self._thetas[: len(inputs)]]
        if node and node not in self._structures:
            self._structures[node] = tuple(map(structure_of, thetas))
        # Triton's kernels skip the steps that nothing reads, so only a probe may ask for taps.
        fuses = self.library.target.backend == "triton"
        kind = "probe_" if fuses and entry.is_probe else ""
        functions = self._functions[kind]
        identity = name, key, self._structures.get(node), entry.on_one_queue, *map(types_of, inputs)
        if identity not in functions:
            roots = [Theta(theta.tree) for theta in thetas] if node else thetas
            label, with_taps = f"{kind}{name}_{len(functions)}", entry.is_probe or not fuses
            function = Function(label, entry, body, roots, inputs, with_taps=with_taps)
            functions[identity], self._texts[label] = function, function.text
        function = functions[identity]
        self.callers[function].add(entry.name)

        prefix = node + "." if node else ""
        arenas = [Arenas({}) for _ in inputs]
        if like_blocks is not None:
            # All entries share the arenas of the first, so that no weight is stored twice.
            kind_of_block = like_blocks, self._structures[node]
            if kind_of_block not in self._arenas:
                self._arenas[kind_of_block] = [Arenas(own.parameters) for own in function.traces]
            arenas = self._arenas[kind_of_block]
        parameters = [
            self._load_weights(entry, trace, own, theta, prefix)
            for trace, own, theta in zip(function.traces, arenas, thetas, strict=True)
        ]
        callee: Function | OutlinedBlock = function
        if outlined:
            callee = self._outline(function, inputs, arenas, entry.is_probe)
        else:
            parameters = [
                own.unpack(entry, trace.parameters, stored)
                for trace, own, stored in zip(function.traces, arenas, parameters, strict=True)
            ]
        return [
            Outputs(outputs.results, {prefix + name: tap for name, tap in outputs.taps.items()})
            for outputs in callee.call(entry, inputs, parameters)
        ]

    def add_entry(self, entry: EntryPoint, results: Mapping[str, Buffer]) -> None:
        self._texts[entry.name], self.signatures[entry.name] = entry.finish(results, {})

    def add_probe(
        self,
        entry: EntryPoint,
        results: Mapping[str, Buffer],
        taps: Sequence[Tapped],
        continued_by: str | None = None,
    ) -> None:
        numbers = {buffer: number for number, buffer in enumerate(results.values())}
        everything, pieces = dict(results), defaultdict(list)
        for tap in taps:
            buffer = tap.symbol.buffer
            if buffer not in numbers:
                numbers[buffer] = len(everything)
                everything[f"{tap.name}@{tap.rank}"] = buffer
            width = tap.symbol.shape[-1] if tap.symbol.shape else None
            columns = Extent.of(tap.symbol.columns or range(width if isinstance(width, int) else 0))
            pieces[tap.name].append(TapPiece(numbers[buffer], columns, tap.position))
        devices = {tap.symbol.buffer: tap.rank for tap in taps}
        self._texts[entry.name], signature = entry.finish(everything, devices)
        by_name = {name: tuple(own) for name, own in pieces.items()}
        self.probes[entry.name] = Probe(signature, by_name, continued_by)

    def write_mlir(self, path: Path, *, for_stand_ins: bool = False) -> dict[str, MachineCode]:
        """Compiles its Triton kernels, unless stand-ins are to take their place."""
        binaries = {}
        if self.library.triton_kernels and not for_stand_ins:
            from sharktank_like.export.triton_binaries import compile_kernels

            binaries = compile_kernels(self.library.triton_kernels, CHIPS[self.library.target.name])
        declarations = [
            f"util.global private @{self._global(rank, name)}{self.library.placed_on(rank)} = "
            f"#flow.parameter.named<{quoted(self._scopes[rank])}::{quoted(name)}> "
            f": {Buffer('', plane.shape, plane.dtype).type}"
            for rank, planes in enumerate(self._planes)
            for name, plane in planes.items()
        ]
        # Executables go first, as the compiler finds each by searching from the top.
        executables = [
            *self.library.executables.values(),
            *(b.executable for b in binaries.values()),
        ]
        functions = [*self.library.functions.values(), *self._texts.values()]
        parts = [*executables, "\n".join(declarations), *functions]
        with replacing(path) as temporary:
            text = "\n\n".join([f"module @{MODULE_NAME}{self._topology()} {{", *parts, "}\n"])
            temporary.write_text(text, encoding="utf-8")
        return {name: binary.machine_code for name, binary in binaries.items()}

    def scratch_bytes(self, rank: int) -> int:
        """For the entry that needs most. Blocks that are alike take turns in the same memory."""
        by_entry = dict.fromkeys(self.signatures, 0)
        for function, entries in self.callers.items():
            for entry in entries & by_entry.keys() if rank < len(function.traces) else ():
                by_entry[entry] += function.traces[rank].scratch_bytes()
        return max(by_entry.values())

    def parameter_types(self, rank: int) -> dict[str, irpa.TensorType]:
        return {name: plane.tensor_type for name, plane in self._planes[rank].items()}

    def write_parameters(self, rank: int, path: Path, *others: irpa.Entry) -> None:
        entries = [plane.to_entry(name) for name, plane in self._planes[rank].items()]
        irpa.write(path, [*entries, *others], f"Writing {path.name}")

    def _outline(
        self, block: Function, like: Sequence[Inputs], arenas: Sequence[Arenas], with_taps: bool
    ) -> OutlinedBlock:
        if (block, with_taps) not in self._outlined:
            new = OutlinedBlock(block, self.library, like, arenas, with_taps=with_taps)
            self._outlined[block, with_taps], self._texts[new.name] = new, new.text
        return self._outlined[block, with_taps]

    def _topology(self) -> str:
        """Tells IREE that CPU devices reach each other's memory."""
        pairs = itertools.permutations(range(self.library.device_count), 2)
        sharing = "{transparent_access = true, unified_memory = true}"
        links = ", ".join(f"(@__device_{a} -> @__device_{b} = {sharing})" for a, b in pairs)
        if not links or self.library.target.backend != "cpu":
            return ""
        return f" attributes {{stream.topology = #hal.device.topology<links = [{links}]>}}"

    def _global(self, rank: int, name: str) -> str:
        return quoted(f"rank{rank}.{name}" if self.library.device_count > 1 else name)

    def _load_weights(
        self, entry: EntryPoint, trace: Trace, arenas: Arenas, theta: Theta, prefix: str
    ) -> list[Symbol]:
        def pack(recipe: Recipe) -> Plane:
            leaves = (self.library.constants.get(n) or theta.tensor(n) for n in recipe.leaf_names)
            return recipe.pack(*leaves)

        makers = {
            f"arena:{dtype_name(dtype)}": functools.partial(arenas.plane, dtype, pack)
            for dtype in arenas.sizes
        }
        for recipe in trace.parameters:
            if recipe not in arenas.places:
                name = f"{'+'.join(recipe.leaf_names)}:{recipe.form}"
                makers[name] = functools.partial(pack, recipe)
        return [self._load(entry, trace.device, prefix + n, make) for n, make in makers.items()]

    def _load(self, entry: EntryPoint, rank: int, name: str, make: Callable[[], Plane]) -> Symbol:
        planes = self._planes[rank]
        if name not in planes:
            planes[name] = make()
        symbol = entry.new(planes[name].shape, planes[name].dtype)
        source = f"@{self._global(rank, name)} : {symbol.buffer.type}"
        entry.lines.append(f"{symbol.buffer.name} = util.global.load {source}")
        return symbol


def kernel_sources(modules: Sequence[ModuleBuilder]) -> KernelSources | None:
    kernels = {name: k for module in modules for name, k in module.library.triton_kernels.items()}
    if not kernels:
        return None
    from sharktank_like.export.triton_binaries import sources_of

    return sources_of(kernels)


def report_kernels(modules: Sequence[ModuleBuilder]) -> tuple[KernelChoice, ...]:
    """Lists the kernels that were chosen, and gives notice of those with a drawback."""
    callers: dict[tuple[str, Kernel], set[str]] = defaultdict(set)
    weights: dict[tuple[str, Kernel], dict[str, None]] = defaultdict(dict)
    for module in modules:
        for function, entries in module.callers.items():
            for use in (use for trace in function.traces for use in trace.uses):
                callers[use.op, use.kernel] |= entries & module.signatures.keys()
                weights[use.op, use.kernel] |= dict.fromkeys(use.weights)
    choices = tuple(
        KernelChoice(op, k.name, tuple(sorted(entries)), tuple(weights[op, k]), k.drawback)
        for (op, k), entries in callers.items()
    )
    for choice in choices:
        if choice.drawback:
            names = dict.fromkeys(weight.partition(": ")[0] for weight in choice.weights)
            notice(f"{choice.drawback}: {', '.join(names) or choice.op}")
    return choices
