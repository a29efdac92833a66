"""Writes a bundle's files, all but the compiled module."""

import hashlib
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from sharktank_like.bundle import folder as bundle
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import (
    FORMAT_VERSION,
    Device,
    MachineCode,
    Manifest,
    Origin,
    Stage,
    serving_config,
)
from sharktank_like.export.input_rounding import (
    choose_bfloat16_nodes,
    choose_nodes,
    with_rounded_inputs,
)
from sharktank_like.export.module import ModuleBuilder, kernel_sources, report_kernels
from sharktank_like.export.paged_llm import StagePlan, add_entries
from sharktank_like.export.targets import for_devices
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.nodes import notice_idle_quantizers
from sharktank_like.ops.kernels.gpu.linear import TILE_ROWS
from sharktank_like.ops.registry import Target
from sharktank_like.quantization.schemes import is_quantized
from sharktank_like.sharding.ranks import split_model
from sharktank_like.sharding.stages import split_blocks
from sharktank_like.support import irpa, records
from sharktank_like.support.errors import InputError
from sharktank_like.support.flags import as_flags
from sharktank_like.support.outputs import write_json
from sharktank_like.support.reporting import timed
from sharktank_like.types.tensors import Leaf


def export_model(
    model: Model, origin: Origin, options: ExportOptions, target: Target, folder: Path
) -> bundle.Bundle:
    model = as_exported(model, options)
    decoder, pages = model.decoder, model.decoder.page_plan()
    max_seq_len = options.max_seq_len or decoder.context_length
    _check_limits(decoder, options.top_k)
    notice_idle_quantizers(model.theta, decoder.nodes())
    activation_dtype, cache_dtype = _choose_types(model, target, options)

    ranks = split_model(model, options.tensor_parallelism_size, by_expert=options.expert_parallel)
    rounded_inputs = () if options.exact else choose_nodes(model, ranks, target)
    may_round = origin.has_weights and not options.exact
    in_bfloat16 = choose_bfloat16_nodes(model, target) if may_round else ()
    ranks = [
        replace(r, theta=with_rounded_inputs(r.theta, rounded_inputs, in_bfloat16)) for r in ranks
    ]
    stage_blocks = split_blocks(model, options.pipeline_parallelism_size)
    plans = [
        StagePlan(ranks, blocks, options, activation_dtype, cache_dtype, max_seq_len)
        for blocks in stage_blocks
    ]
    with timed("Tracing the model"):
        written = [
            trace_stage(plan, n, origin, target, with_probes=origin.has_weights)
            for n, plan in enumerate(plans)
        ]
    triton_kernels: dict[str, MachineCode] = {}
    for module, stage in written:
        triton_kernels |= module.write_mlir(folder / stage.mlir)
    if sources := kernel_sources([module for module, _ in written]):
        write_json(folder / bundle.KERNELS, records.to_json(sources), indent=None)
    for module, stage in written if origin.has_weights else ():
        for rank, device in enumerate(stage.devices):
            seal = irpa.Entry.of_text(bundle.SEAL_ENTRY, device.seal)
            module.write_parameters(rank, folder / device.archive, seal)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        origin=origin,
        options=options,
        target=target.name,
        target_flags=for_devices(target.flags, len(ranks)),
        compilation=None,
        vocabulary_size=decoder.vocabulary_size,
        max_seq_len=max_seq_len,
        end_tokens=model.end_tokens,
        activation_dtype=activation_dtype,
        kv_cache_dtype=cache_dtype,
        rounded_inputs=rounded_inputs,
        kernels=report_kernels([module for module, _ in written]),
        stages=tuple(stage for _, stage in written),
        triton_kernels=triton_kernels,
        generation_config=model.generation_config,
        model_name=model.name,
        scheme=model.scheme if is_quantized(model.theta) else "none",
        layer_formats=_layer_formats(model),
        cpu_features=tuple(sorted({f for m, _ in written for f in m.library.cpu_features})),
        bfloat16_inputs=in_bfloat16,
        reaches={pool: reach for pool in pages.pools if (reach := pages.reach(pool))},
    )
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    probes = {
        stage.mlir: {name: records.to_json(probe) for name, probe in module.probes.items()}
        for module, stage in written
    }
    write_json(folder / bundle.PROBES, probes, indent=None)
    attention = decoder.blocks[pages.owners(pages.pools[0])[0]].attention
    config = serving_config(
        manifest, len(decoder.blocks), attention.kv_head_count, attention.head_dim
    )
    write_json(folder / bundle.CONFIG, config)
    write_json(folder / bundle.MANIFEST, records.to_json(manifest))
    return bundle.Bundle(folder)


def as_exported(model: Model, options: ExportOptions) -> Model:
    decoder = model.decoder.for_context(options.max_seq_len)
    window_cache = decoder.window_cache or options.window_cache
    return replace(model, decoder=replace(decoder, window_cache=window_cache))


def trace_stage(
    plan: StagePlan, number: int, origin: Origin, target: Target, *, with_probes: bool
) -> tuple[ModuleBuilder, Stage]:
    stage = f".stage{number}" if plan.options.pipeline_parallelism_size > 1 else ""
    count = len(plan.ranks)
    suffixes = [stage + (f".rank{rank}" if count > 1 else "") for rank in range(count)]
    module = ModuleBuilder(
        target,
        [r.theta for r in plan.ranks],
        [f"model{s}" for s in suffixes],
        plan.options.block_seq_stride,
    )
    add_entries(module, plan, with_probes=with_probes)
    devices = tuple(
        Device(
            scope=f"model{suffix}",
            archive=f"parameters{suffix}.irpa",
            cache=plan.caches(rank)[0].piece,
            page_elements=plan.caches(rank)[0].page_elements,
            more_caches=tuple(plan.caches(rank)[1:]),
            seal=_seal(origin, plan, suffix),
            parameters=module.parameter_types(rank),
            scratch_bytes=module.scratch_bytes(rank),
        )
        for rank, suffix in enumerate(suffixes)
    )
    return module, Stage(f"model{stage}.mlir", f"model{stage}.vmfb", module.signatures, devices)


def _layer_formats(model: Model) -> dict[str, int]:
    formats = Counter[str]()
    for name, node in model.decoder.nodes().items():
        weight, inputs = (model.theta.optional_tensor(name, key) for key in ("weight", "q_input"))
        if weight is not None and "q_input" in node.slots():
            formats[describe_format(weight, inputs)] += 1
    return dict(formats.most_common())


def describe_format(weight: Leaf, inputs: Leaf | None) -> str:
    without_shape = re.sub(r"\[[\d, ]*\]", "", weight.describe(), count=1)
    return without_shape + (f"; inputs {inputs.describe()}" if inputs else "")


def _seal(origin: Origin, plan: StagePlan, suffix: str) -> str:
    weights = (
        origin.fingerprint,
        as_flags(origin.quantization),
        len(plan.ranks),
        plan.blocks,
        suffix,
    )
    return hashlib.sha256(repr(weights).encode()).hexdigest()


def _choose_types(model: Model, target: Target, options: ExportOptions) -> tuple[str, str]:
    """Of the activations and of the cache."""
    if target.backend == "cpu":
        return options.activation_dtype or "float32", model.cache_dtype(
            options.kv_cache_dtype, "float16"
        )
    if options.block_seq_stride % TILE_ROWS:
        raise InputError(f"on a GPU, --block-seq-stride must be a multiple of {TILE_ROWS}")
    if target.name == "vulkan" and options.tensor_parallelism_size > 1:
        raise InputError(
            "IREE cannot compile tensor parallelism for Vulkan; use a pipeline instead"
        )
    has_bf16 = "bf16" in target.features
    if options.activation_dtype == "bfloat16" and not has_bf16:
        raise InputError(f"{target.name} has no bfloat16 products; use float16 or float32")
    is_bf16 = model.theta.tensor("token_embd.weight").dtype == torch.bfloat16
    default = "bfloat16" if has_bf16 and is_bf16 else "float16"
    activations = options.activation_dtype or default
    cache = model.cache_dtype(
        options.kv_cache_dtype, default if activations == "float32" else activations
    )
    return (
        activations,
        "float8_e4m3fnuz" if cache == "float8_e4m3fn" and "fnuz" in target.features else cache,
    )


def _check_limits(decoder: Decoder, top_k: int | None) -> None:
    if top_k is not None and top_k > decoder.vocabulary_size:
        raise InputError(
            f"--top-k {top_k} is more than the {decoder.vocabulary_size} tokens there are"
        )
