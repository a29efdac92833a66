"""Reads a torch file by itself: a state dict of Meta, torchtune, gpt-fast or transformers."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from sharktank_like.checkpoints.hf import adapters
from sharktank_like.checkpoints.hf.folder import lasting_options, read_generation, translate
from sharktank_like.checkpoints.quantized.modules import read_modules
from sharktank_like.checkpoints.quantized.tinygemm import tinygemm
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.torch import meta_files
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import (
    Module,
    Place,
    Rows,
    Translation,
    paired_rotary,
)
from sharktank_like.models.layers import Attention
from sharktank_like.models.nodes import LinearNode
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.tokenizer import Tokenizer
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor

_CONFIG_FILES = ("config.json", "params.json")
_TABLE = "tok_embeddings.weight"
_RECOMPUTED_BUFFERS = ("rope.freqs", "freqs_cis")
_NODES = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_norm")
_META = (
    *("attention_norm", "attention.wq", "attention.wk", "attention.wv", "attention.wo", "ffn_norm"),
    "feed_forward",
)
_TORCHTUNE = (
    *("sa_norm", "attn.q_proj", "attn.k_proj", "attn.v_proj", "attn.output_proj", "mlp_norm"),
    "mlp",
)


def read_state_dict(path: Path, config_path: Path | None) -> Dataset:
    if adapters.is_adapter_file(path):
        adapters.refuse_adapter(path, path.parent)
    tensors = {
        _as_weight(name): tensor
        for name, tensor in meta_files.read_parts(path).items()
        if name not in _RECOMPUTED_BUFFERS
    }
    adapters.refuse_lora_tensors(tensors, path)
    adapters.notice_adapter(path.parent)
    config_path = _find_config(config_path or path.parent, path)
    config = _read_config(config_path, tensors)
    translation = translate(config)
    if _TABLE in tensors:
        config.choice("model_type", dict.fromkeys(("llama", "mistral")))
        names = _find_names(tensors, translation.decoder.blocks[0].attention)
        is_tied = translation.tied or (_is_torchtune(tensors) and "output.weight" not in tensors)
        translation = replace(translation, names=names, tied=is_tied)
    heading = f"the weights in {path} do not fit {config_path}"
    stored = read_modules(tensors, tinygemm(_input_counts(translation)), heading)
    theta = rename(stored, translation, heading, lenient=_TABLE not in tensors)
    tokenizer = meta_files.read_tokenizer(path.parent) or meta_files.read_tokenizer(
        config_path.parent
    )
    end_tokens, settings = read_generation(config_path)
    end_tokens = end_tokens or _usual_end_tokens(tokenizer)
    model = Model(translation.decoder, theta, tokenizer, end_tokens, settings)
    return replace(model, source_config=lasting_options(config.given)).to_dataset()


def _as_weight(name: str) -> str:
    """torchtune calls a norm's weight its scale."""
    return name.removesuffix("scale") + "weight" if name.endswith("norm.scale") else name


def _find_config(place: Path, weights: Path) -> Path:
    if not place.is_dir():
        return place
    for name in _CONFIG_FILES:
        if (place / name).exists():
            return place / name
    raise InputError(
        f"{weights} does not say what model it is, and {place} has no "
        f"{' or '.join(_CONFIG_FILES)}; name one with --config"
    )


def _read_config(path: Path, tensors: Mapping[str, InferenceTensor]) -> Settings:
    config = Settings(read_json(path), str(path))
    if "model_type" in config or "dim" not in config:
        return config
    vocabulary = next(iter(tensors[_TABLE].shape), None) if _TABLE in tensors else None
    return Settings(meta_files.read_params(config, vocabulary), str(path))


def _is_torchtune(stored: Collection[str]) -> bool:
    return any(".sa_norm." in name for name in stored)


def _find_names(stored: Collection[str], attention: Attention) -> dict[str, Place]:
    *modules, layer = (
        f"layers.{{}}.{name}" for name in (_TORCHTUNE if _is_torchtune(stored) else _META)
    )
    names: dict[str, Place] = {
        "token_embd": "tok_embeddings",
        **{f"blk.{{}}.{node}": module for node, module in zip(_NODES, modules, strict=True)},
        **paired_rotary(modules[1], modules[2], attention),
        "blk.{}.ffn_gate": f"{layer}.w1",
        "blk.{}.ffn_up": f"{layer}.w3",
        "blk.{}.ffn_down": f"{layer}.w2",
        "output_norm": "norm",
        "output": "output",
    }
    is_fused = "layers.0.attention.wqkv.weight" in stored
    return names | (_fused_and_paired("layers.{}.attention.wqkv", attention) if is_fused else {})


def _fused_and_paired(name: str, attention: Attention) -> dict[str, Place]:
    """gpt-fast has Meta's Q, K and V one after the other."""
    heads = (attention.head_count, attention.kv_head_count, attention.kv_head_count)
    total = sum(heads) * attention.head_dim
    q, k, v = torch.arange(total).view(sum(heads), -1, 2).split(heads)
    rows = {"q": q.mT, "k": k.mT, "v": v}
    return {f"blk.{{}}.attn_{x}": Module(name, Rows(r.flatten(), total)) for x, r in rows.items()}


def _input_counts(translation: Translation) -> dict[str, int]:
    return {
        translation.modules_of(name)[0].name: node.inputs
        for name, node in translation.decoder.nodes().items()
        if isinstance(node, LinearNode)
    }


def _usual_end_tokens(tokenizer: Tokenizer | None) -> tuple[int, ...]:
    if tokenizer is None:
        return ()
    encoded = (tokenizer.encode(text, special_tokens=False) for text in meta_files.END_TOKENS)
    return tuple(tokens[0] for tokens in encoded if len(tokens) == 1)
