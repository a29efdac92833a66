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
_GEMMA = _LLAMA | {"head_dim": 16, "pad_token_id": 2}
_GEMMA2 = _GEMMA | {"sliding_window": 11, "query_pre_attn_scalar": 9}
_GEMMA4 = _GEMMA | {
    "sliding_window": 11,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 3.0,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 44}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 52}
_GROUPED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
_DEEPSEEK = (_LLAMA | _GROUPED_EXPERTS) | {
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
_HYBRID = _LLAMA | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_TOWER = {key: _VISION[key] for key in list(_VISION)[:5]} | {"patch_size": 14}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 72, "num_position_embeddings": 4, "patch_size": 2}
_KIMI_TOWER = {key: _VISION[key] for key in list(_VISION)[:4]}
MULTIMODAL = {
    "llama4": ("llama4_text", _VISION),
    "gemma3": ("gemma3_text", _TOWER),
    "gemma4": ("gemma4_text", None),
    "mistral3": ("ministral3", _TOWER | {"head_dim": 8}),
    "kimi_k25": ("deepseek_v3", _KIMI_TOWER),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN_TOWER),
}
"""The type of the language model, and the config of the part that sees."""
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
    "gemma": _GEMMA,
    "gemma2": _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA2,
    "gemma4_text": _GEMMA4,
    "phi3": _LLAMA | {"pad_token_id": 2},
    "olmo2": _LLAMA | {"pad_token_id": 2},
    "olmo3": _LLAMA | {"pad_token_id": 2, "sliding_window": 11},
    "granite": _LLAMA,
    "smollm3": _LLAMA | {"pad_token_id": 2, "no_rope_layer_interval": 2},
    "gpt_neox": _POSITIONED | {"intermediate_size": 100, "rotary_pct": 0.5},
    "ministral3": _LLAMA | {"head_dim": 16},
    "qwen2_moe": _LLAMA | _QWEN_EXPERTS,
    "glm4_moe": _LLAMA | _GROUPED_EXPERTS | {"head_dim": 16},
    "gpt_oss": _LLAMA | {"head_dim": 16, "num_local_experts": 5, "num_experts_per_tok": 2},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "qwen3_next": _HYBRID | _QWEN_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _QWEN_EXPERTS,
}


def _rope(kind, **options):
    common = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    original = {} if kind == "dynamic" else {"original_max_position_embeddings": 40}
    return {"rope_parameters": common | original | options}


_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
_FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2, "bias": True}
_TIED = {"tie_word_embeddings": True}
_UNTIED = {"tie_word_embeddings": False}
_BIASED = {"attention_bias": True}
_SLOW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
_MINISTRAL3 = _rope(
    "yarn", factor=16.0, original_max_position_embeddings=10, llama_4_scaling_beta=0.4
)
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [2.0, 5.0, 9.0],
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 44,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}


def _two_ropes(full):
    sliding = {"rope_type": "default", "rope_theta": 90.0}
    both = {"full_attention": full["rope_parameters"], "sliding_attention": sliding}
    return _FIRST_SLIDES | {"rope_parameters": both}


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
    "gemma": {},
    "gemma, biases, untied": _BIASED | _UNTIED | _SLOW_ROPE | {"hidden_act": "relu"},
    "gemma2": {},
    "gemma2, no caps, the second slides": {
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "gemma3_text": _two_ropes(_rope("linear")),
    "gemma3_text, capped, biases": _BIASED | _FIRST_SLIDES | {"final_logit_softcapping": 3.0},
    "gemma3": _two_ropes(_rope("linear")),
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gemma4_text, experts, keys as values": _FIRST_SLIDES | _GEMMA4_EXPERTS,
    "gemma4_text, own rope, biases": _BIASED
    | _two_ropes(_rope("proportional", partial_rotary_factor=0.5)),
    "gemma4": _FIRST_SLIDES,
    "phi3": {"sliding_window": 11},
    "phi3, longrope on a part, tied": _TIED
    | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 64},
    "olmo2": {},
    "olmo2, biases, tied": _BIASED | _TIED | _SLOW_ROPE,
    "olmo3": _two_ropes(_rope("yarn", attention_factor=1.2)),
    "granite": {
        "embedding_multiplier": 5.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
    },
    "granite, biases, tied": _BIASED | _TIED | {"mlp_bias": True},
    "smollm3": {},
    "smollm3, a window, biases": _WINDOW | _BIASED | {"no_rope_layers": [0, 1], "mlp_bias": True},
    "gpt_neox": {},
    "gpt_neox, sequential, scaled, tied": _TIED
    | _rope("yarn", partial_rotary_factor=0.7)
    | {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"},
    "ministral3": _MINISTRAL3,
    "ministral3, a window": _MINISTRAL3 | {"sliding_window": 11},
    "mistral3": _MINISTRAL3,
    "mistral3, of mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2_moe": {},
    "qwen2_moe, normalized, a window, a dense layer": _WINDOW
    | {"norm_topk_prob": True, "mlp_only_layers": [1], "qkv_bias": False, "stacked": True},
    "glm4_moe": _BIASED | {"use_qk_norm": True},
    "glm4_moe, one group, unnormalized": _rope("yarn", partial_rotary_factor=0.25)
    | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "n_shared_experts": 2},
    "gpt_oss": _rope("yarn", truncate=False) | {"sliding_window": 11, "swiglu_limit": 1.0},
    "gpt_oss, no biases on attention": {"attention_bias": False, "swiglu_alpha": 1.2},
    "deepseek_v2": _rope("yarn", mscale=0.7, mscale_all_dim=0.7) | {"q_lora_rank": None},
    "deepseek_v2, groups, biases": _BIASED
    | {"topk_method": "group_limited_greedy", "mlp_bias": True, "rms_norm_eps": 0.01},
    "deepseek_v3": _rope("yarn", mscale=1.0, mscale_all_dim=1.0),
    "deepseek_v3, rotary in halves, unnormalized": _rope("yarn", mscale_all_dim=0.5)
    | {"rope_interleave": False, "norm_topk_prob": False, "stacked": True},
    "kimi_k25": _UNTIED | _rope("yarn", mscale=1.0, mscale_all_dim=1.0),
    "qwen3_next": {},
    "qwen3_next, biases, a dense layer": _BIASED
    | _rope("yarn", partial_rotary_factor=0.5)
    | {"mlp_only_layers": [0], "norm_topk_prob": False, "linear_conv_kernel_dim": 3},
    "qwen3_5_text": {},
    "qwen3_5": _TIED | {"rms_norm_eps": 0.01},
    "qwen3_5_moe_text": {},
    "qwen3_5_moe": {"stacked": True},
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
    *(name for name in VARIANTS if "," not in name and name not in ("ministral", *MULTIMODAL)),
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
    text_type, vision = MULTIMODAL.get(model_type, (model_type, None))
    options = json.loads(json.dumps(_CONFIGS[text_type] | options))  # transformers edits them
    kind = transformers.AutoModelForCausalLM
    if model_type in MULTIMODAL:
        kind = transformers.AutoModelForImageTextToText
        tied = {key: options[key] for key in _TIED if key in options}
        text = {"model_type": text_type} | options
        options = {"text_config": text, "vision_config": vision and dict(vision), **tied}
    config = transformers.AutoConfig.for_model(model_type, **options)
    # Its default attention leaves out the cap on the scores.
    exact = {"attn_implementation": "eager"} if model_type == "gemma2" else {}
    return randomize(kind.from_config(config, **exact))
