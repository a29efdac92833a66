"""Makes a Dataset of a GGUF model."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_end_tokens, read_tokenizer
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.families import gguf_architectures
from sharktank_like.models.families.blocks import with_attention, with_blocks
from sharktank_like.models.families.settings import Settings, under
from sharktank_like.models.families.translation import (
    Module,
    Place,
    Translation,
    biased_in,
    fused_attention,
    paired_rotary,
    pattern_of,
)
from sharktank_like.models.layers import Block
from sharktank_like.support.errors import InputError
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor, Leaf

_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout")


def read_model(
    metadata: Mapping[str, Any],
    stored: Mapping[str, Leaf],
    path: Path,
    is_paired: bool | None = None,
) -> Dataset:
    """`is_paired` overrides the rotary order that the architecture has in GGUF files."""
    general = Settings(metadata, str(path))
    architecture = general.choice("general.architecture", gguf_architectures())
    prefix, leaves = metadata["general.architecture"] + ".", dict(stored)
    options = under(prefix, metadata)
    table = leaves.get("token_embd.weight")
    if not isinstance(table, InferenceTensor) or not table.shape:
        raise InputError(f"token_embd.weight is missing from {path}")
    config = Settings(options, str(path), prefix).with_defaults(vocab_size=table.shape[0])
    decoder = architecture.read(config, set(leaves))
    config.refuse_unread(*_HARMLESS)
    if isinstance(factors := leaves.pop("rope_freqs.weight", None), InferenceTensor):
        decoder = with_blocks(decoder, lambda _, block: _with_rotary_factors(block, factors))

    names = _find_names(decoder, leaves, architecture.is_paired if is_paired is None else is_paired)
    if architecture.names:
        names |= architecture.names(decoder)
    ones = dict.fromkeys(architecture.unweighted, torch.ones(decoder.blocks[0].attention.head_dim))
    translation = Translation(decoder, names, (), "output.weight" not in leaves, ones)
    found = biased_in(leaves)  # the metadata does not tell, and what one block has, all must have
    biased = {node for node in names if translation.modules_of(node)[0].name in found}
    translation = replace(translation, biased=biased)
    theta = rename(leaves, translation, f"the weights in {path} do not fit its metadata")
    tokenizer, sampling = read_tokenizer(metadata), _read_sampling(metadata)
    return Model(decoder, theta, tokenizer, read_end_tokens(metadata), sampling).to_dataset()


def _with_rotary_factors(block: Block, stored: InferenceTensor) -> Block:
    """`rope_freqs.weight` is the only record of Llama 3's scaling."""
    rotary, factors = block.attention.rotary, stored.dequantize().flatten()
    if rotary is None:
        return block
    if len(rotary.divisors or ()) == len(factors):  # `Attention` refuses a wrong length
        factors = factors * torch.tensor(rotary.divisors or ())
    return with_attention(block, rotary=replace(rotary, divisors=tuple(factors.tolist())))


def _read_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {  # the file's floats have 32 bits
        _SAMPLING_NAMES.get(key, key): float(f"{value:.7g}") if isinstance(value, float) else value
        for key, value in under("general.sampling.", metadata).items()
    }


def _find_names(decoder: Decoder, stored: Collection[str], is_paired: bool) -> dict[str, Place]:
    """Our names are GGUF's, but for a few."""
    names: dict[str, Place] = {node: node for node in map(pattern_of, decoder.nodes())}
    attention = decoder.blocks[0].attention
    if is_paired and attention.rotary is not None:
        names |= paired_rotary("blk.{}.attn_q", "blk.{}.attn_k", attention)
    elif "blk.0.attn_qkv.weight" in stored:
        names |= fused_attention("blk.{}.attn_qkv", attention)
    for node in [node for node in names if node.endswith("_exps")]:
        names[node] = (Module(node), Module(node.replace("_exps", ".{expert}")))  # as in 2023
    return names
