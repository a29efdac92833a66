"""Tiny checkpoints of every family.

    folder = write("mixtral", tmp_path, tokenizer=True, num_hidden_layers=3)

`VARIANTS` lists those that transformers writes and runs. For `LOOKALIKES`, it writes a model with
the same mathematics, whose tensors are then stored as the publisher stores them.
"""

import json
from pathlib import Path

import safetensors.torch
import torch
import transformers

import sharktank_like as stl
from sharktank_like.models.nodes import slots_of
from tests.helpers.common import randomize, write_tokenizer

_COMMON = {
    "vocab_size": 301,
    "hidden_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_POSITIONED = _COMMON | {"max_position_embeddings": 160}
_LLAMA = _POSITIONED | {"intermediate_size": 100, "num_key_value_heads": 2}
_LLAMA4 = _LLAMA | {
    "head_dim": 16,
    "intermediate_size": 44,
    "intermediate_size_mlp": 100,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    "attention_chunk_size": 13,
    "floor_scale": 7,
    "attn_scale": 0.4,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "vision_output_dim": 16,
    "projector_input_dim": 16,
    "projector_output_dim": 16,
}
_CONFIGS = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 11},
    "ministral": _LLAMA | {"sliding_window": 11, "head_dim": 12},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "gpt2": _POSITIONED,
    "gptj": _POSITIONED | {"rotary_dim": 8},
    "bloom": _COMMON,
    "falcon": _POSITIONED,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 44},
    "llama4_text": _LLAMA4,
    "llama4": _LLAMA4,
}


def _rope(kind, **options):
    common = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    original = {} if kind == "dynamic" else {"original_max_position_embeddings": 40}
    return {"rope_parameters": common | original | options}


_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}
_TIED = {"tie_word_embeddings": True}

VARIANTS = {
    "mistral": {},
    "mistral, no window, own head size": {"sliding_window": None, "head_dim": 20},
    "ministral": _FIRST_SLIDES,
    "qwen2": {},
    "qwen2, window from a layer on, tied": _WINDOW | _TIED | {"max_window_layers": 1},
    "qwen2, yarn": _rope("yarn"),
    "qwen2, yarn's options": _rope(
        "yarn", beta_fast=4.0, beta_slow=0.5, truncate=False, mscale=2.0, mscale_all_dim=0.5
    ),
    "qwen2, dynamic rope": _rope("dynamic"),
    "qwen3": {},
    "qwen3, window per layer, biases, yarn": (
        _WINDOW | _FIRST_SLIDES | {"attention_bias": True} | _rope("yarn", attention_factor=1.4)
    ),
    "gpt2": {},
    "gpt2, scaled by depth": {
        "scale_attn_by_inverse_layer_idx": True,
        "reorder_and_upcast_attn": True,
        "n_inner": 100,
    },
    "gpt2, unscaled, untied": {
        "scale_attn_weights": False,
        "tie_word_embeddings": False,
        "activation_function": "relu",
    },
    "gptj": {},
    "gptj, all rotary, tied": _TIED | {"rotary_dim": 12, "activation_function": "gelu_fast"},
    "bloom": {},
    "bloom, residual from the norm": {
        "apply_residual_connection_post_layernorm": True,
        "num_attention_heads": 4,
    },
    "bloom, slow but exact": {"slow_but_exact": True, "pretraining_tp": 2},
    "falcon": {},
    "falcon, new decoder": _NEW_FALCON,
    "falcon, new decoder with one norm": (
        _NEW_FALCON | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 100} | _rope("yarn")
    ),
    "falcon, alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "mixtral": {},
    "mixtral, window, stored as stacks": {"sliding_window": 9, "stacked": True},
    "qwen3_moe": {},
    "qwen3_moe, normalized, a dense layer": {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_moe, every second, stored as stacks": (
        _WINDOW | {"decoder_sparse_step": 2, "stacked": True}
    ),
    "llama4_text": {},
    "llama4_text, two experts, no extras": {
        "num_experts_per_tok": 2,
        "moe_layers": [0],
        "no_rope_layers": [0, 1],
        "use_qk_norm": False,
        "attn_temperature_tuning": False,
        "attention_chunk_size": None,
        "attention_bias": True,
    },
    "llama4_text, yarn under the norm": _rope("yarn") | {"rms_norm_eps": 0.1},
    "llama4": _rope("llama3", low_freq_factor=1.0, high_freq_factor=1.0),
}
"""The name begins with the `model_type`."""


def _keep(state):
    return state


def _replaced(state, replacements):
    for old, new in replacements.items():
        state = {name.replace(old, new): tensor for name, tensor in state.items()}
    return state


def _fused(state, fused_name, groups=1):
    """Q, K and V in one module. With `groups`, each KV head follows its own queries."""
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        rows = [part.chunk(groups)[group] for group in range(groups) for part in parts]
        state[name.replace("q_proj", fused_name)] = torch.cat(rows)
    return state


def _as_qwen(state):
    names = {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "self_attn": "attn",
        "o_proj": "c_proj",
        "up_proj": "w1",
        "gate_proj": "w2",
        "down_proj": "c_proj",
    }
    return _replaced(_fused(state, "c_attn"), names)


def _as_baichuan(state):
    return _fused(state, "W_pack")


def _as_baichuan2(state):
    """Its head's rows count only by their direction."""
    state["lm_head.weight"] *= torch.rand(len(state["lm_head.weight"]), 1) + 0.5
    return _as_baichuan(state)


def _as_internlm2(state):
    names = {
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn": "attention",
        "o_proj": "wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    }
    return _replaced(_fused(state, "wqkv", _LLAMA["num_key_value_heads"]), names)


_FULL_HEADS = {"num_key_value_heads": 6}
_SLOW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_PUBLISHED = _POSITIONED | {"intermediate_size": 100}
_BAICHUAN_13B = _COMMON | {"intermediate_size": 100, "model_max_length": 160}

LOOKALIKES = {
    "qwen": (
        ("qwen2", _FULL_HEADS | _SLOW_ROPE),
        _COMMON
        | {"intermediate_size": 200, "kv_channels": 12, "seq_length": 160, "rotary_emb_base": 500},
        _as_qwen,
    ),
    "baichuan, 1, 7B": (("llama", _FULL_HEADS), _PUBLISHED, _as_baichuan),
    "baichuan, 1, 13B": (("llama", _FULL_HEADS), _BAICHUAN_13B, _as_baichuan),
    "baichuan, 2, 7B": (("llama", _FULL_HEADS), _PUBLISHED | {"z_loss_weight": 0}, _as_baichuan2),
    "baichuan, 2, 13B": (
        ("llama", _FULL_HEADS),
        _BAICHUAN_13B | {"z_loss_weight": 0},
        _as_baichuan2,
    ),
    "internlm": (
        ("llama", _FULL_HEADS | _SLOW_ROPE | {"attention_bias": True}),
        _PUBLISHED | {"bias": True, "rotary": {"base": 500, "type": "dynamic"}},
        _keep,
    ),
    "internlm2": (
        ("llama", _SLOW_ROPE),
        _LLAMA
        | {"bias": False, "rope_theta": 500, "rope_scaling": {"type": "dynamic", "factor": 2}},
        _as_internlm2,
    ),
}
"""The model that transformers makes, the publisher's config, and how the tensors are stored."""

ONE_OF_EACH = [
    *(name for name in VARIANTS if "," not in name and name not in ("ministral", "llama4")),
    "qwen",
    "baichuan, 2, 13B",
    "internlm",
    "internlm2",
]


def write(name, folder, tokenizer=False, **changes):
    """`changes` update the config. Returns the folder."""
    write_with_model(name, folder, **changes)
    if tokenizer:
        write_tokenizer(folder, changes.get("vocab_size", _COMMON["vocab_size"]))
    return folder


def write_with_model(name, folder, **changes):
    """Returns transformers' model. That of a Baichuan 13B has rotary in place of ALiBi."""
    model_type = name.partition(",")[0]
    if name not in LOOKALIKES:
        options = VARIANTS.get(name, {}) | changes
        stacked = options.pop("stacked", False)
        model = _make(model_type, options)
        model.save_pretrained(folder, save_original_format=not stacked)
        return model
    (model_type_there, options), config, store = LOOKALIKES[name]
    model = _make(model_type_there, options | changes)
    if store is _as_baichuan2:
        model.lm_head.weight.data /= model.lm_head.weight.norm(dim=1, keepdim=True)
    if model_type == "qwen" and "intermediate_size" in changes:
        changes["intermediate_size"] *= 2
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(
        json.dumps(config | changes | {"model_type": model_type})
    )
    state = store({key: tensor.clone() for key, tensor in model.state_dict().items()})
    safetensors.torch.save_file(state, Path(folder, "model.safetensors"))
    return model


def random_theta(nodes):
    """Weights and biases for a layer or a decoder that belongs to no family."""
    torch.manual_seed(0)
    shapes = {name: slot.shape for name, slot in slots_of(nodes).items()}
    return stl.Theta(
        {
            name: torch.randn(shape) / (shape[-1] ** 0.5 if shape[1:] else 1)
            for name, shape in shapes.items()
            if name.endswith(("weight", "bias"))
        }
    )


def _make(model_type, options):
    options = json.loads(json.dumps(_CONFIGS[model_type] | options))  # transformers edits them
    if model_type == "llama4":
        config = transformers.Llama4Config(text_config=options, vision_config=_VISION)
        return randomize(transformers.Llama4ForConditionalGeneration(config))
    config = transformers.AutoConfig.for_model(model_type, **options)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))
