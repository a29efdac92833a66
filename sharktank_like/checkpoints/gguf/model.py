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
from sharktank_like.models.families.blocks import first_moe, with_attention, with_blocks
from sharktank_like.models.families.settings import Settings, under
from sharktank_like.models.families.translation import (
    PREDICTS_AHEAD,
    SHARES_KEYS,
    Module,
    Place,
    Translation,
    biased_in,
    forms_of,
    fused_attention,
    fused_gate_and_up,
    paired_rotary,
    pattern_of,
)
from sharktank_like.models.layers import Block
from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import MOST_BLOCKS
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor, Leaf

_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout", "nextn_predict_layers")
_ROTARY_TABLES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_OTHER_NAMES: dict[str, Place] = {
    "blk.{}.attn_post_norm": "blk.{}.post_attention_norm",
    "blk.{}.ffn_post_norm": "blk.{}.post_ffw_norm",
    "blk.{}.ffn_score_bias": Module("blk.{}.exp_probs_b.bias", bare=True),
    # llama.cpp drops an axis of one when it quantizes a file.
    "blk.{}.ffn_gate_inp_shexp": Module("blk.{}.ffn_gate_inp_shexp", convert=torch.atleast_2d),
}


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
    for name in _ROTARY_TABLES:  # they are options, so families read them as such
        if isinstance(factors := leaves.pop(name, None), InferenceTensor):
            options[name] = factors.dequantize().flatten().tolist()
    config = Settings(options, str(path), prefix).with_defaults(vocab_size=table.shape[0])
    total = config.size("block_count", most=MOST_BLOCKS)
    ahead = config.count("nextn_predict_layers", 0, most=total - 1)
    config = config.with_options(block_count=total - ahead)
    decoder = architecture.read(config, set(leaves))
    if "rope_freqs.weight" in config.unread():
        divisors = torch.tensor(config.get("rope_freqs.weight"))
        decoder = with_blocks(decoder, lambda _, block: _with_rotary_factors(block, divisors))
    config.refuse_unread(*_HARMLESS)
    skipped = {f"blk.{index}.*": PREDICTS_AHEAD for index in range(total - ahead, total)}
    for index, block in enumerate(decoder.blocks):
        if block.attention.shares_kv_with is not None:
            skipped[f"blk.{index}.attn_[kv][._]*"] = SHARES_KEYS

    names = _find_names(decoder, leaves, architecture.is_paired if is_paired is None else is_paired)
    if architecture.names:
        names |= architecture.names(decoder)
    ones = dict.fromkeys(architecture.unweighted, torch.ones(()))
    translation = Translation(decoder, names, (), "output.weight" not in leaves, ones, skipped)
    found = biased_in(leaves)  # the metadata does not tell, and what one block has, all must have
    biased = {node for node in names if translation.modules_of(node)[0].name in found}
    translation = replace(translation, biased=biased)
    theta = rename(leaves, translation, f"the weights in {path} do not fit its metadata")
    tokenizer, sampling = read_tokenizer(metadata), _read_sampling(metadata)
    return Model(decoder, theta, tokenizer, read_end_tokens(metadata), sampling).to_dataset()


def _with_rotary_factors(block: Block, factors: torch.Tensor) -> Block:
    """`rope_freqs.weight` is the only record of Llama 3's scaling."""
    if (rotary := block.attention.rotary) is None:
        return block
    if len(rotary.divisors or ()) == len(factors):  # `Attention` refuses a wrong length
        factors = factors * torch.tensor(rotary.divisors or ())
    return with_attention(block, rotary=replace(rotary, divisors=tuple(factors.tolist())))


def _read_sampling(metadata: Mapping[str, Any]) -> dict[str, Any]:
    settings = {  # the file's floats have 32 bits
        _SAMPLING_NAMES.get(key, key): float(f"{value:.7g}") if isinstance(value, float) else value
        for key, value in under("general.sampling.", metadata).items()
    }
    return settings | ({"do_sample": True} if settings.get("temperature") else {})


def _find_names(decoder: Decoder, stored: Collection[str], is_paired: bool) -> dict[str, Place]:
    """Our names are GGUF's, but for a few."""
    names: dict[str, Place] = {node: node for node in map(pattern_of, decoder.nodes())}
    attention = next((b for b in decoder.blocks if b.attention.rotary), decoder.blocks[0]).attention
    if is_paired and attention.rotary is not None:
        names |= paired_rotary("blk.{}.attn_q", "blk.{}.attn_k", attention)
    elif "blk.0.attn_qkv.weight" in stored and not decoder.blocks[0].attention.delta_rule:
        names |= fused_attention("blk.{}.attn_qkv", attention)
    if moe := first_moe(decoder):
        gate_and_up = fused_gate_and_up("blk.{}.ffn_gate_up_exps", moe.expert.hidden_width)
        for node in ("blk.{}.ffn_gate", "blk.{}.ffn_up", "blk.{}.ffn_down"):
            apart = Module(f"{node}_exps"), Module(f"{node}.{{expert}}")  # the second as in 2023
            names[f"{node}_exps"] = (*apart, *forms_of(gate_and_up.get(node, ())))
    return names | {node: place for node, place in _OTHER_NAMES.items() if node in names}
