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
from sharktank_like.checkpoints.torch.meta_files import TABLE, read_tokenizer
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Rows, Translation, paired_rotary
from sharktank_like.models.nodes import LinearNode
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor

_CONFIG_FILES = ("config.json", "params.json")
_RECOMPUTED_BUFFERS = ("rope.freqs", "freqs_cis")
_BLOCK_NAMES = {  # Meta's, and torchtune's
    "attn_norm": ("attention_norm", "sa_norm"),
    "attn_q": ("attention.wq", "attn.q_proj"),
    "attn_k": ("attention.wk", "attn.k_proj"),
    "attn_v": ("attention.wv", "attn.v_proj"),
    "attn_output": ("attention.wo", "attn.output_proj"),
    "ffn_norm": ("ffn_norm", "mlp_norm"),
    "ffn_gate": ("feed_forward.w1", "mlp.w1"),
    "ffn_up": ("feed_forward.w3", "mlp.w3"),
    "ffn_down": ("feed_forward.w2", "mlp.w2"),
}


def read_state_dict(path: Path, config_path: Path | None) -> Dataset:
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
    if TABLE in tensors:
        config.choice("model_type", dict.fromkeys(("llama", "mistral")))
        translation = _with_metas_names(translation, tensors)
    heading = f"the weights in {path} do not fit {config_path}"
    stored = read_modules(tensors, tinygemm(_input_counts(translation)), heading)
    theta = rename(stored, translation, heading, lenient=TABLE not in tensors)
    tokenizer = read_tokenizer(path.parent) or read_tokenizer(config_path.parent)
    end_tokens, settings = read_generation(config_path)
    if tokenizer and not end_tokens:
        encoded = (tokenizer.encode(text, special_tokens=False) for text in meta_files.END_TOKENS)
        end_tokens = tuple(tokens[0] for tokens in encoded if len(tokens) == 1)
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
    vocabulary = next(iter(tensors[TABLE].shape), None) if TABLE in tensors else None
    return Settings(meta_files.read_params(config, vocabulary), str(path))


def _with_metas_names(translation: Translation, stored: Collection[str]) -> Translation:
    is_torchtune = any(".sa_norm." in name for name in stored)
    names = {"token_embd": "tok_embeddings", "output_norm": "norm", "output": "output"}
    for node, (meta, torchtune) in _BLOCK_NAMES.items():
        names["blk.{}." + node] = "layers.{}." + (torchtune if is_torchtune else meta)
    attention = translation.decoder.blocks[0].attention
    reordered = paired_rotary(names["blk.{}.attn_q"], names["blk.{}.attn_k"], attention)
    if "layers.0.attention.wqkv.weight" in stored:  # gpt-fast has them one after the other
        heads = (attention.head_count, attention.kv_head_count, attention.kv_head_count)
        total = sum(heads) * attention.head_dim
        q, k, v = torch.arange(total).view(sum(heads), -1, 2).split(heads)
        for node, rows in {
            "blk.{}.attn_q": q.mT,
            "blk.{}.attn_k": k.mT,
            "blk.{}.attn_v": v,
        }.items():
            reordered[node] = Module("layers.{}.attention.wqkv", Rows(rows.flatten(), total))
    is_tied = translation.tied or (is_torchtune and "output.weight" not in stored)
    return replace(translation, names=names | reordered, tied=is_tied)


def _input_counts(translation: Translation) -> dict[str, int]:
    return {
        translation.modules_of(name)[0].name: node.inputs
        for name, node in translation.decoder.nodes().items()
        if isinstance(node, LinearNode)
    }
