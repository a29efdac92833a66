"""Writes the files of a torch module's bundle, all but the compiled module."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.fx import Graph

from sharktank_like import ops
from sharktank_like.bundle import folder as files
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import (
    FORMAT_VERSION,
    FORWARD,
    CachePiece,
    Device,
    Extent,
    Interface,
    Manifest,
    Origin,
    Port,
    Stage,
)
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.exporter import describe_format
from sharktank_like.export.graphs.emitting import emit
from sharktank_like.export.graphs.fusing import fuse_products
from sharktank_like.export.graphs.modules import ModuleGraph
from sharktank_like.export.graphs.nodes import calls
from sharktank_like.export.graphs.splitting import graph_of_rank
from sharktank_like.export.module import ModuleBuilder, Tapped, kernel_sources, report_kernels
from sharktank_like.export.targets import for_devices
from sharktank_like.models.step import Step
from sharktank_like.ops.registry import Target
from sharktank_like.support import irpa, records
from sharktank_like.support.outputs import write_json
from sharktank_like.support.reporting import timed
from sharktank_like.types.theta import Theta

_NO_CACHE = CachePiece("", Extent(0, 0), Extent(0, 0))


def export_module(
    traced: ModuleGraph,
    interface: Interface,
    ports: Sequence[Port],
    origin: Origin,
    options: ExportOptions,
    target: Target,
    folder: Path,
) -> Manifest:
    """Returns the manifest, for the caller to complete and write."""
    count = options.tensor_parallelism_size
    suffixes = [f".rank{rank}" * (count > 1) for rank in range(count)]
    module = ModuleBuilder(target, [Theta({})] * count, [f"model{s}" for s in suffixes], 1)
    module.library.constants = traced.constants.leaves
    graphs = [
        graph_of_rank(traced.graph, traced.styles, r, count, traced.constants) for r in range(count)
    ]
    with timed("Writing the kernels"):
        for graph in graphs:
            fuse_products(graph)
        for is_probe in (False, True):
            _add_entry(module, traced, graphs, ports, is_probe)
    triton_kernels = module.write_mlir(folder / "model.mlir")
    if sources := kernel_sources([module]):
        write_json(folder / files.KERNELS, records.to_json(sources), indent=None)
    probes = {name: records.to_json(probe) for name, probe in module.probes.items()}
    write_json(folder / files.PROBES, {"model.mlir": probes}, indent=None)

    devices = []
    for rank, suffix in enumerate(suffixes):
        seal = hashlib.sha256(repr((origin, traced.styles, count, rank)).encode()).hexdigest()
        archive, types = f"parameters{suffix}.irpa", module.parameter_types(rank)
        module.write_parameters(rank, folder / archive, irpa.Entry.of_text(files.SEAL_ENTRY, seal))
        devices.append(Device(f"model{suffix}", archive, _NO_CACHE, 0, seal, types))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        origin=origin,
        options=options,
        target=target.name,
        target_flags=for_devices(target.flags, count),
        compilation=None,
        vocabulary_size=0,
        max_seq_len=0,
        end_tokens=(),
        activation_dtype=traced.operand_dtype,
        kv_cache_dtype="",
        rounded_inputs=traced.rounded_inputs,
        kernels=report_kernels([module]),
        stages=(Stage("model.mlir", "model.vmfb", module.signatures, tuple(devices)),),
        triton_kernels=triton_kernels,
        cpu_features=tuple(sorted(module.library.cpu_features)),
        interface=interface,
    )
    return replace(manifest, layer_formats=_layer_formats(traced.captured.graph))


def _add_entry(
    module: ModuleBuilder,
    traced: ModuleGraph,
    graphs: Sequence[Graph],
    ports: Sequence[Port],
    is_probe: bool,
) -> None:
    def body(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Any]:
        inputs = list(given.values())
        return emit(traced.captured, graphs[rank], inputs[0].trace, inputs, step)

    entry = EntryPoint("probe_" * is_probe + FORWARD, module.library, is_probe=is_probe)
    first = {port.name: entry.argument(port) for port in ports}
    others = [{n: entry.transfer(x, r) for n, x in first.items()} for r in range(1, len(graphs))]
    outputs = module.call(entry, "body", None, body, [first, *others])
    results = {f"output{n}": y.buffer for n, y in enumerate(outputs[0].results)}
    if not is_probe:
        module.add_entry(entry, results)
        return
    taps = []
    for rank, (graph, own) in enumerate(zip(graphs, outputs, strict=True)):
        starts = {node.meta.get("tap"): node.meta.get("first_column", 0) for node in graph.nodes}
        taps += [Tapped(name, x, rank, starts[name]) for name, x in own.taps.items()]
    module.add_probe(entry, results, taps)


def _layer_formats(graph: Graph) -> dict[str, int]:
    layers = {
        w.name: (w, g["quantizer"]) for _, g in calls(graph, ops.fused_linear) for w in g["weights"]
    }
    return dict(Counter(describe_format(*layer) for layer in layers.values()).most_common())
