"""`inspect`: a model's tensors and quantizers, or a bundle's entries and kernels."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sharktank_like.building.readme import describe_call
from sharktank_like.bundle.folder import Bundle, is_bundle, refuse_lora
from sharktank_like.bundle.manifest import Extent, MachineCode, Port
from sharktank_like.support import records
from sharktank_like.support.arguments import Lora
from sharktank_like.support.reporting import format_bytes

if TYPE_CHECKING:
    from sharktank_like.checkpoints.sources import Source


@dataclass(frozen=True)
class Inspection:
    text: str
    record: dict[str, Any]

    def __repr__(self) -> str:
        return self.text

    def to_json(self) -> dict[str, Any]:
        return self.record


def inspect(source: "Source", *, lora: Lora = None) -> Inspection:
    """Describes any source, or a bundle, which needs no torch."""
    if isinstance(source, str | os.PathLike) and is_bundle(source):
        refuse_lora(source, lora)
        bundle = Bundle(source)
        return Inspection(_describe_bundle(bundle), records.to_json(bundle.manifest))
    return _inspect_dataset(source, lora)


def _inspect_dataset(source: "Source", lora: Lora) -> Inspection:
    from sharktank_like.checkpoints.sources import load
    from sharktank_like.types.dataset import NAME, SCHEME, TORCH_MODULE

    dataset = load(source, lora=lora)
    leaves = dataset.root_theta.flatten()
    about = {key: dataset.properties.get(key) for key in (NAME, SCHEME, "generation_config")}
    record = {
        **about,
        "config": dataset.properties.get("config"),
        "bytes": dataset.nbytes,
        "leaves": {
            n: {"format": leaf.describe(), "bytes": leaf.nbytes} for n, leaf in leaves.items()
        },
    }
    tokenizer = "with" if dataset.properties.get("tokenizer") else "without"
    kind = "of a torch module" if TORCH_MODULE in dataset.properties else f"{tokenizer} a tokenizer"
    summary = f"{len(leaves)} leaves, {format_bytes(dataset.nbytes)}, {kind}"
    labels = zip(("model", "scheme", "generation"), about.values(), strict=True)
    lines = [f"{label:12}{value}" for label, value in labels if value]
    return Inspection("\n".join([f"{dataset.root_theta}\n", *lines, summary]), record)


def _describe_bundle(bundle: Bundle) -> str:
    manifest = bundle.manifest
    origin, options, compilation = manifest.origin, manifest.options, manifest.compilation
    lines = [
        *([f"model       {manifest.model_name}"] if manifest.model_name else []),
        f"source      {origin.source or 'the dataset in the bundle'}",
        *(f"adapter     {adapter}" for adapter in origin.lora),
        f"scheme      {manifest.describe_scheme()}",
        *(f"  {count:5} layers of {text}" for text, count in manifest.layer_formats.items()),
        f"target      {manifest.target}, "
        + (f"compiled by IREE {compilation.iree_version}" if compilation else "not compiled"),
    ]
    if manifest.interface is None:
        lines += [
            f"types       {manifest.activation_dtype} activations, {manifest.kv_cache_dtype} cache",
            f"context     {manifest.max_seq_len} tokens, in pages of {options.block_seq_stride}",
        ]
    else:
        lines += [f"types       {manifest.activation_dtype} operands of products"]
        lines += [f"{label:12}{text}" for label, text in describe_call(manifest)]
    if manifest.rounded_inputs:
        lines.append(
            f"rounding    {len(manifest.rounded_inputs)} layers' inputs to int8, in blocks"
        )
    if manifest.bfloat16_inputs:
        lines.append(f"rounding    {len(manifest.bfloat16_inputs)} layers' inputs to bfloat16")
    for stage in manifest.stages:
        lines.append(stage.mlir + _describe_extent("blocks", stage.devices[0].cache.blocks))
        for device in stage.devices:
            path, heads = (
                bundle.folder / device.archive,
                _describe_extent("KV heads", device.cache.kv_heads),
            )
            size = format_bytes(path.stat().st_size) if path.exists() else "absent"
            lines.append(f"  {device.archive}: {size}, scope {device.scope}{heads}")
        for name, entry in stage.entries.items():
            arguments, results = _describe_ports(entry.arguments), _describe_ports(entry.results)
            lines.append(f"  {name}({arguments}) -> {results}")
    lines.append("kernels")
    for choice in manifest.kernels:
        lines.append(f"  {choice.op:16} {choice.kernel:24} {', '.join(choice.entries)}")
        lines += [f"    {name}" for name in choice.weights]
        lines += [f"    note: {choice.drawback}"] if choice.drawback else []
    if kernels := compilation.machine_code if compilation else manifest.triton_kernels:
        lines += ["machine code", *_describe_machine_code(kernels)]
    return "\n".join(lines)


def _describe_machine_code(kernels: dict[str, MachineCode]) -> list[str]:
    """Names the products and whatever spills. The rest would only bury them."""

    def spills(code: MachineCode) -> str:
        known = f"spills {code.spilled_bytes} bytes" if code.spilled_bytes else "no spills"
        return "spills unknown" if code.spilled_bytes is None else known

    lines, others = [], Counter[str]()
    for name, code in kernels.items():
        if code.matrix_instructions or code.spilled_bytes or re.match(r"linear_b?f", name):
            instructions = ", ".join(code.matrix_instructions) or "NO matrix instructions"
            loads = "; asynchronous loads" if code.asynchronous_loads else ""
            lines.append(f"  {name:40} {spills(code):16} {instructions}{loads}")
        else:
            others[spills(code)] += 1
    return lines + [f"  {count} other kernels, {state}" for state, count in others.items()]


def _describe_extent(name: str, extent: Extent) -> str:
    last = f"-{extent.span[-1]}" if extent.count > 1 else ""
    return f", {name} {extent.start}{last}" if extent.count else ""


def _describe_ports(ports: tuple[Port, ...]) -> str:
    return ", ".join(f"{port.name}[{', '.join(map(str, port.shape))}]" for port in ports)
