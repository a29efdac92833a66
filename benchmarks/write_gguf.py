"""Writes a Hugging Face Llama folder as GGUF, using `transformers` and `gguf` alone."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding


def write_gguf(folder: Path, path: Path, kind: str = "F16", tensors_per_part: int = 0) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_per_part)
    _add_config(writer, config)
    _add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # which lists a tied table once
        data = parameter.detach()
        if "q_proj" in name or "k_proj" in name:  # GGUF keeps rotary partners side by side
            data = data.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if data.dim() > 1 else "F32"]
        array = gguf.quantize(data.contiguous().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), array, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_config(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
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
