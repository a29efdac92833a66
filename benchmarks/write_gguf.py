"""Writes a Hugging Face model as llama.cpp's converter would, using `transformers` and `gguf`."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

Encoder = Callable[[str, np.ndarray], tuple[str, np.ndarray]]
"""From a matrix's name and values to its type and bytes."""

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "llama4_text": "llama4",
}
_LAYER_NORMED = ("gpt2", "gptj", "bloom", "falcon")


def write_gguf(
    folder: Path, path: Path, kind: str | Encoder = "F16", tensors_per_part: int = 0
) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    write_model(model, folder, path, kind, tensors_per_part)


def write_model(
    model: Any,
    folder: Path,
    path: Path,
    kind: str | Encoder = "F16",
    tensors_per_part: int = 0,
    architecture: str | None = None,
) -> None:
    """`folder` has the tokenizer. `architecture` names a family with the same mathematics."""
    config = model.config
    architecture = architecture or _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    _add_config(writer, config, architecture)
    _add_tokenizer(writer, folder, config)
    for name, tensor in _tensors(model, architecture):
        stored, data = "F32", tensor.contiguous().numpy()
        if data.ndim > 1 and "ffn_gate_inp" not in name and "position_embd" not in name:
            stored, data = kind(name, data) if callable(kind) else encode(kind, data)
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[stored])
    finish(writer)


def encode(kind: str, values: np.ndarray) -> tuple[str, np.ndarray]:
    return kind, gguf.quantize(values, gguf.GGMLQuantizationType[kind])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Any, architecture: str) -> Iterator[tuple[str, torch.Tensor]]:
    config, kinds = model.config, {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], config.num_hidden_layers)
    state = {name: p.detach() for name, p in model.named_parameters()}  # with a tied table once
    for name, data in state.items():
        if ".experts." in name:
            block, data = name.split(".")[2], data.mT if architecture == "llama4" else data
            parts = ("gate", "up") if name.endswith("gate_up_proj") else ("down",)
            for part, rows in zip(parts, data.chunk(len(parts), 1), strict=True):
                yield f"blk.{block}.ffn_{part}_exps.weight", rows
        elif architecture == "qwen" and "_proj" in name and name.split(".")[-2][0] in "qkv":
            if "q_proj" in name:
                fused = torch.cat([state[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
                yield f"blk.{name.split('.')[2]}.attn_qkv.{name.rpartition('.')[2]}", fused
        else:
            known = name.removeprefix("transformer.") if architecture == "bloom" else name
            ours = names.get_name(known, (".weight", ".bias"))
            yield ours, _rearranged(name, data, config, architecture)


def _rearranged(name: str, data: torch.Tensor, config: Any, architecture: str) -> torch.Tensor:
    if architecture == "gpt2" and ".c_" in name:
        return data.t()
    if "query_key_value" in name:  # from one KV head's Q, K and V after another's
        dim = config.hidden_size // config.num_attention_heads
        groups = data.unflatten(0, (_kv_heads(config), -1, dim))
        parts = groups[:, :-2], groups[:, -2:-1], groups[:, -1:]
        return torch.cat([part.flatten(0, 2) for part in parts])
    if architecture in ("llama", "baichuan", "internlm2") and (
        "q_proj" in name or "k_proj" in name
    ):
        halves = data.unflatten(0, (-1, 2, _head_dim(config) // 2))
        return halves.transpose(1, 2).flatten(0, 2)  # rotary partners go side by side
    return data


def _head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _kv_heads(config: Any) -> int:
    if config.model_type == "falcon":
        return config.num_kv_heads if config.new_decoder_architecture else 1
    return getattr(config, "num_key_value_heads", config.num_attention_heads)


def _add_config(writer: gguf.GGUFWriter, config: Any, architecture: str) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(_kv_heads(config))
    if architecture in _LAYER_NORMED:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        if architecture == "gptj":
            writer.add_rope_dimension_count(config.rotary_dim)
        return
    hidden_width = getattr(config, "intermediate_size_mlp", config.intermediate_size)
    writer.add_feed_forward_length(hidden_width * (2 if architecture == "qwen" else 1))
    writer.add_key_length(_head_dim(config))
    writer.add_value_length(_head_dim(config))
    writer.add_rope_dimension_count(_head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if architecture == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if architecture == "llama4":
        writer.add_expert_feed_forward_length(config.intermediate_size)
        writer.add_interleave_moe_layer_step(config.interleave_moe_layer_step)


def _add_rope(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain, _ = LlamaRotaryEmbedding.compute_default_rope_parameters(config)
        writer.add_tensor(
            "rope_freqs.weight", (plain / LlamaRotaryEmbedding(config).inv_freq).numpy()
        )


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Any) -> None:
    """A byte-level tokenizer that splits as SmolLM's does, or none."""
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    definition = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    ids = definition["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in added else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=config.vocab_size).add_to_gguf(
        writer, quiet=True
    )
