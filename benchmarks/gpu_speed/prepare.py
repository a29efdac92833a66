"""Makes a folder that checks and times the GPU kernels on a card, with weights made on the spot.

python -m benchmarks.gpu_speed.prepare --target h100 -o kit    # with the gpu extra, and no GPU
python kit                                                     # with iree-base-runtime and numpy
"""

import argparse
import json
import shutil
from dataclasses import replace
from pathlib import Path

import torch

import sharktank_like
from sharktank_like.building.origin import prepare_shapes
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import Port, gpu_driver_of
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.export.compiler import compile_file
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.exporter import trace_stage
from sharktank_like.export.module import ModuleBuilder, kernel_sources
from sharktank_like.export.paged_llm import StagePlan
from sharktank_like.export.targets import choose_target
from sharktank_like.models.step import Step
from sharktank_like.ops.emit.tracing import Trace
from sharktank_like.ops.kernels.triton.launch import Launch, write_dispatch
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.sharding.ranks import split_model
from sharktank_like.support import records
from sharktank_like.types.dtypes import dtype_name

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}
SCHEMES = {"fp8": "fp8", "bf16": "none"}
CYCLED_BYTES, MOST_COPIES = 2**29, 32
"""A timed kernel goes round copies of its weights, so that it never finds them in a cache."""


def prepare(folder: Path, target: str, config: dict, tokens: int = 512, launches: int = 64) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name, scheme in SCHEMES.items():
        write_modules(folder / name, folder / "config.json", scheme, target, tokens, launches)
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sharktank_like.__file__).parent, folder / "sharktank_like", ignore=ignored)
    shutil.copytree(Path(__file__).parent, folder / "benchmarks/gpu_speed", ignore=ignored)
    (folder / "benchmarks/__init__.py").touch()
    (folder / "__main__.py").write_text(
        "from pathlib import Path\n\nfrom benchmarks.gpu_speed.run import main\n\n"
        "main(Path(__file__).parent)\n"
    )


def write_modules(
    folder: Path, config: Path, scheme: str, chip: str, tokens: int, launches: int
) -> None:
    model, origin = prepare_shapes(config, QuantizeOptions(scheme))
    decoder, target, options = model.decoder, choose_target(chip, "triton"), ExportOptions(chip)
    blocks = range(len(decoder.blocks))
    plan = StagePlan(
        split_model(model, 1), blocks, options, "bfloat16", "bfloat16", decoder.context_length
    )
    module, stage = trace_stage(plan, 0, origin, target, with_probes=True)
    timed = ModuleBuilder(target, [model.theta], ["model"], options.block_seq_stride)
    kernels = [
        add_timed_entries(timed, phase, launch, launches)
        for phase, length in (("prefill", tokens), ("decode", 1))
        for launch in trace_block(timed, model, length, tokens)
    ]
    folder.mkdir()
    for name, each in (("model", module), ("kernels", timed)):
        each.write_mlir(folder / f"{name}.mlir")
        compile_file(folder / f"{name}.mlir", folder / f"{name}.vmfb", target.flags)
        (folder / f"{name}.mlir").unlink()
    block = decoder.blocks[0]
    description = {
        "driver": gpu_driver_of(target.name),
        "tokens": tokens,
        "launches": launches,
        "stride": options.block_seq_stride,
        "head_dim": block.attention.head_dim,
        "epsilon": block.norm.epsilon,
        "frequencies": block.attention.rotary.frequencies(block.attention.head_dim),
        "stage": records.to_json(stage),
        "probes": {name: records.to_json(probe) for name, probe in module.probes.items()},
        "kernels": kernels,
    }
    (folder / "description.json").write_text(json.dumps(description))
    (folder / "kernels.json").write_text(
        json.dumps(records.to_json(kernel_sources([module, timed])))
    )


def trace_block(module: ModuleBuilder, model, length: int, context: int) -> list[Launch]:
    """With fixed sizes, which give the same tiles as the model's own."""
    trace, block, stride = (
        Trace(module.library),
        model.decoder.blocks[0],
        module.library.page_stride,
    )
    geometry, pages = block.page_geometry(1, stride), context // stride + 1
    batch = Batch(*(trace.new(shape, torch.int64) for shape in ([1], [1], [1, pages])))
    cache = LayerCache(trace.new([1 + pages, geometry.page_elements], torch.bfloat16), geometry, 0)
    x = trace.new([1, length, model.decoder.width], torch.bfloat16)
    block(x, sharktank_like.Theta(model.theta("blk", 0).tree), Step(batch, cache))
    trace.flush()
    return trace.launches


def add_timed_entries(module: ModuleBuilder, phase: str, launch: Launch, count: int) -> dict:
    """One launches the kernel once, and the other `count` times more."""
    pointers = module.library.triton_kernels[launch.kernel][1].pointers
    name, arguments = f"{phase}{len(module.signatures) // 2}", []
    for pointer, (buffer, role) in zip(pointers, launch.tensors, strict=True):
        is_cycled = role == "input" and pointer.name in ("codes", "cache")
        copies = (
            min(count, MOST_COPIES, -(-CYCLED_BYTES // buffer.largest_bytes)) if is_cycled else 1
        )
        port = Port(pointer.name, dtype_name(buffer.dtype), buffer.shape)
        arguments.append(records.to_json(port) | {"copies": copies, "is_input": role == "input"})
    for suffix, repeats in (("once", 1), ("often", 1 + count)):
        entry, choices = EntryPoint(f"{name}_{suffix}", module.library, is_probe=False), []
        for argument in arguments:
            port = Port(argument["name"], argument["dtype"], tuple(argument["shape"]))
            ports = [replace(port, name=f"{port.name}_{n}") for n in range(argument["copies"])]
            choices.append(
                [entry.argument(p, in_place=not argument["is_input"]).buffer for p in ports]
            )
        for repeat in range(repeats):  # each launch updates the last one's results, so none overlap
            buffers = [own[repeat % len(own)] for own in choices]
            tensors = tuple((b, "updated" if b in entry.in_place else "input") for b in buffers)
            write_dispatch(entry, replace(launch, tensors=tensors))
        module.add_entry(entry, {"result": list(entry.in_place)[-1]})
    label = launch.kernel.rpartition("_")[0]
    return {"phase": phase, "kernel": label, "entry": name, "arguments": arguments}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--target", required=True, help="an AMD or NVIDIA chip, such as h100")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    if args.output.exists():
        parser.error(f"{args.output} exists")
    prepare(args.output, args.target, LLAMA_3_8B)
    print(f"Copy {args.output} to the card's machine, and run `python {args.output.name}` there.")


if __name__ == "__main__":
    main()
