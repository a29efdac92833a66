"""A module in the making: its functions, its entries and the parameters that they load."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path

from sharktank_like.export.entries import Entry
from sharktank_like.export.functions import Body, Function, Inputs, Outputs, structure_of, types_of
from sharktank_like.export.manifest import (
    MODULE_NAME,
    SCOPE,
    KernelChoice,
    Probe,
    Signature,
    TapPlace,
)
from sharktank_like.ops import cpu  # noqa: F401 (registers the kernels)
from sharktank_like.ops.registry import Kernel, Target
from sharktank_like.ops.tracing import Buffer, Library, Recipe, Symbol
from sharktank_like.support import irpa
from sharktank_like.support.reporting import notice
from sharktank_like.types.planes import Plane
from sharktank_like.types.theta import Theta


class Module:
    def __init__(self, target: Target, theta: Theta) -> None:
        self.library = Library(target)
        self.signatures: dict[str, Signature] = {}
        self.probes: dict[str, Probe] = {}
        self._theta = theta
        self._structures: dict[str, Hashable] = {}
        self._functions: dict[Hashable, Function] = {}
        self._callers: dict[Function, set[str]] = defaultdict(set)
        self._planes: dict[str, Plane] = {}
        self._texts: dict[str, str] = {}

    def call(
        self, entry: Entry, name: str, key: Hashable, body: Body, inputs: Inputs, node: str = ""
    ) -> Outputs:
        """Calls `body` on the subtree at `node`, tracing it only if nothing like it was traced.

        `key` must tell apart bodies of one `name` that behave differently.
        """
        theta = self._theta(node) if node else self._theta
        if node not in self._structures:
            self._structures[node] = structure_of(theta)
        identity = (name, key, self._structures[node], types_of(inputs))
        if identity not in self._functions:
            unique_name = f"{name}_{len(self._functions)}"
            function = Function(unique_name, self.library, body, Theta(theta.tree), inputs)
            self._functions[identity], self._texts[unique_name] = function, function.text
        function = self._functions[identity]
        self._callers[function].add(entry.name)

        prefix = node + "." if node else ""
        parameters = [self._load(entry, r, theta, prefix) for r in function.trace.parameters]
        outputs = function.call(entry, inputs, parameters)
        return Outputs(outputs.results, {prefix + n: tap for n, tap in outputs.taps.items()})

    def add_entry(self, entry: Entry, results: Mapping[str, Buffer]) -> None:
        self._texts[entry.name], self.signatures[entry.name] = entry.finish(results)

    def add_probe(
        self, entry: Entry, results: Mapping[str, Buffer], taps: Mapping[str, Symbol]
    ) -> None:
        names = {buffer: name for name, buffer in results.items()}
        for name, symbol in taps.items():
            names.setdefault(symbol.buffer, f"tap:{name}")
        numbers = {buffer: number for number, buffer in enumerate(names)}
        places = {
            name: TapPlace(numbers[tap.buffer], tap.columns.start if tap.columns else 0, tap.width)
            for name, tap in taps.items()
        }
        self._texts[entry.name], signature = entry.finish({n: b for b, n in names.items()})
        self.probes[entry.name] = Probe(signature, places)

    def write(self, mlir: Path, parameters: Path) -> dict[str, irpa.TensorType]:
        """Writes both files, and returns the parameters' types."""
        for choice in self.kernel_choices():
            if choice.drawback:
                notice(f"{choice.op} is slow, as {choice.drawback}: {'; '.join(choice.weights)}")
        declarations = [
            f"util.global private @{_quoted(name)} = #flow.parameter.named"
            f'<"{SCOPE}"::{_quoted(name)}> : {Buffer("", plane.shape, plane.dtype).type}'
            for name, plane in self._planes.items()
        ]
        parts = ["\n".join(declarations), *self.library.executables.values(), *self._texts.values()]
        mlir.write_text("\n\n".join([f"module @{MODULE_NAME} {{", *parts, "}\n"]), encoding="utf-8")
        entries = [plane.to_entry(name) for name, plane in self._planes.items()]
        irpa.write(parameters, entries, "Writing the parameters")
        return {entry.name: entry.type for entry in entries if entry.type}

    def kernel_choices(self) -> tuple[KernelChoice, ...]:
        callers: dict[tuple[str, Kernel], set[str]] = defaultdict(set)
        weights: dict[tuple[str, Kernel], dict[str, None]] = defaultdict(dict)
        for function, entries in self._callers.items():
            for use in function.trace.uses:
                callers[use.op, use.kernel] |= entries & self.signatures.keys()
                weights[use.op, use.kernel] |= dict.fromkeys(use.weights)
        return tuple(
            KernelChoice(op, k.name, tuple(sorted(entries)), tuple(weights[op, k]), k.drawback)
            for (op, k), entries in callers.items()
        )

    def _load(self, entry: Entry, recipe: Recipe, theta: Theta, prefix: str) -> Symbol:
        name = f"{prefix}{'+'.join(recipe.leaf_names)}:{recipe.form}"
        if name not in self._planes:
            self._planes[name] = recipe.pack(*map(theta.tensor, recipe.leaf_names))
        symbol = entry.new(self._planes[name].shape, self._planes[name].dtype)
        buffer = symbol.buffer
        entry.lines.append(f"{buffer.name} = util.global.load @{_quoted(name)} : {buffer.type}")
        return symbol


def _quoted(text: str) -> str:
    """An MLIR string. Whatever a tensor is called, its name stays text."""
    safe = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(safe)}"'
