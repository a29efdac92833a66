"""Writes a bundle's files, all but the compiled module."""

from dataclasses import replace
from pathlib import Path

from sharktank_like.export import bundle
from sharktank_like.export.manifest import FORMAT_VERSION, Manifest, Origin, serving_config
from sharktank_like.export.module import Module
from sharktank_like.export.options import ExportOptions
from sharktank_like.export.paged_llm import add_entries
from sharktank_like.export.targets import resolve_target
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.nodes import notice_idle_quantizers
from sharktank_like.support import records
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import write_json


def export_model(
    model: Model, origin: Origin, options: ExportOptions, folder: Path
) -> bundle.Bundle:
    decoder, target = model.decoder, resolve_target(options.target)
    max_seq_len = options.max_seq_len or decoder.context_length
    _check_limits(decoder, max_seq_len, options.top_k)
    notice_idle_quantizers(model.theta, decoder.nodes())
    options = replace(
        options,
        activation_dtype=options.activation_dtype or "float32",
        kv_cache_dtype=model.cache_dtype(options.kv_cache_dtype, default="float16"),
    )

    module = Module(target, model.theta)
    add_entries(module, decoder, options)
    parameters = module.write(folder / bundle.MLIR, folder / bundle.PARAMETERS)
    geometry = decoder.page_geometry(options.block_seq_stride)
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        origin=origin,
        options=replace(options, target=target.name, max_seq_len=max_seq_len),
        target_flags=target.flags,
        compilation=None,
        vocabulary_size=decoder.vocabulary_size,
        max_seq_len=max_seq_len,
        end_tokens=model.end_tokens,
        page_elements=geometry.page_elements,
        kernels=module.kernel_choices(),
        entries=module.signatures,
        parameters=parameters,
    )
    if model.tokenizer is not None:
        model.tokenizer.save(folder)
    probes = {name: records.to_json(probe) for name, probe in module.probes.items()}
    write_json(folder / bundle.PROBES, probes)
    config = serving_config(
        manifest, geometry.layer_count, geometry.kv_head_count, geometry.head_dim
    )
    write_json(folder / bundle.CONFIG, config)
    write_json(folder / bundle.MANIFEST, records.to_json(manifest))
    return bundle.Bundle(folder)


def _check_limits(decoder: Decoder, max_seq_len: int, top_k: int | None) -> None:
    if max_seq_len > decoder.context_length:
        raise InputError(
            f"--max-seq-len {max_seq_len} is past the model's context of {decoder.context_length}"
        )
    if top_k is not None and top_k > decoder.vocabulary_size:
        raise InputError(
            f"--top-k {top_k} is more than the {decoder.vocabulary_size} tokens there are"
        )
