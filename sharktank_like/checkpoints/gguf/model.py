"""Makes a Dataset of a GGUF model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_end_tokens, read_tokenizer
from sharktank_like.checkpoints.writing.names import pattern_of
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.families.gguf_metadata import (
    ARCHITECTURES,
    SECOND_NORM,
    with_rotary_factors,
)
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    Module,
    Place,
    Translation,
    fused_attention,
    paired_rotary,
)
from sharktank_like.support.errors import InputError
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor, Leaf

_SAMPLING = "general.sampling."
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout")


def read_gguf(path: Path) -> Dataset:
    return read_model(*read_parts(path), path)


def read_model(
    metadata: Mapping[str, Any],
    stored: Mapping[str, Leaf],
    path: Path,
    is_paired: bool | None = None,
) -> Dataset:
    """`is_paired` overrides the rotary order that the architecture has in GGUF files."""
    architecture = Settings(metadata, str(path)).choice("general.architecture", ARCHITECTURES)
    prefix, leaves = metadata["general.architecture"] + ".", dict(stored)
    options = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    config, table = Settings(options, str(path), prefix), leaves.get("token_embd.weight")
    if not isinstance(table, InferenceTensor) or not table.shape:
        raise InputError(f"token_embd.weight is missing from {path}")
    decoder = architecture.read(config, table.shape[0], leaves)
    config.refuse_unread(*_HARMLESS)
    if isinstance(factors := leaves.pop("rope_freqs.weight", None), InferenceTensor):
        decoder = with_rotary_factors(decoder, factors.dequantize().flatten())

    names = _find_names(decoder, leaves, architecture.is_paired if is_paired is None else is_paired)
    ones = torch.ones(decoder.blocks[0].attention.head_dim)
    unweighted = ("blk.{}.attn_q_norm", "blk.{}.attn_k_norm") if prefix == "llama4." else ()
    translation = Translation(
        decoder,
        names,
        _find_biased(names, leaves),
        tied="output.weight" not in leaves,
        constants=dict.fromkeys(unweighted, ones),
    )
    theta = rename(leaves, translation, f"the weights in {path} do not fit its metadata")
    tokenizer, sampling = read_tokenizer(metadata), _read_sampling(metadata)
    return Model(decoder, theta, tokenizer, read_end_tokens(metadata), sampling).to_dataset()


def _read_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = {k.removeprefix(_SAMPLING): v for k, v in metadata.items() if k.startswith(_SAMPLING)}
    return {  # the file's floats have 32 bits
        _SAMPLING_NAMES.get(key, key): float(f"{value:.7g}") if isinstance(value, float) else value
        for key, value in given.items()
    }


def _find_names(decoder: Decoder, stored: Collection[str], is_paired: bool) -> dict[str, Place]:
    """Our names are GGUF's, but for a few."""
    names: dict[str, Place] = {node: node for node in map(pattern_of, decoder.nodes())}
    attention = decoder.blocks[0].attention
    if is_paired and attention.rotary is not None:
        names |= paired_rotary("blk.{}.attn_q", "blk.{}.attn_k", attention)
    elif "blk.0.attn_qkv.weight" in stored:
        names |= fused_attention("blk.{}.attn_qkv", attention)
    if SECOND_NORM in stored:
        names |= {"blk.{}.attn_norm": "blk.{}.attn_norm_2", "blk.{}.ffn_norm": "blk.{}.attn_norm"}
    for node in [node for node in names if node.endswith("_exps")]:
        names[node] = (Module(node), Module(node.replace("_exps", ".{expert}")))  # as in 2023
    return names


def _find_biased(names: Mapping[str, Place], stored: Collection[str]) -> set[str]:
    """The metadata does not tell. What one block has, all must have."""
    found = {pattern_of(name).removesuffix(".bias") for name in stored if name.endswith(".bias")}
    return {
        node
        for node, place in names.items()
        if (place.name if isinstance(place, Module) else place) in found
    }
