"""How llama.cpp's converter lays out the families that have more than Llama has."""

import math
import re

import gguf
import torch
import transformers

from benchmarks.write_gguf import encode, finish
from tests.helpers import families

_GEMMA = {"query_pre_attn_scalar": 16}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 10}
_LAST_IS_FULL = {"num_hidden_layers": 4, "layer_types": None}
CASES = {  # GGUF has no record of these options
    "gemma": {},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gemma4_text": {"vocab_size_per_layer_input": 301},
    "gemma4_text, experts, keys as values": {"vocab_size_per_layer_input": 301},
    "phi3": {},
    "phi3, longrope on a part, tied": {"hidden_size": 96, "num_attention_heads": 8},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "gpt_neox": {},
    "ministral3": {
        "rope_parameters": _YARN
        | {"rope_theta": 500.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}
    },
    "qwen2_moe": {},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v3": {},
    "qwen3_next": _LAST_IS_FULL,
    "qwen3_5_text": _LAST_IS_FULL,
    "qwen3_5_moe_text": _LAST_IS_FULL,
}
IN_BLOCKS = {
    **dict.fromkeys(("hidden_size", "intermediate_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 64),
    **dict.fromkeys(("q_lora_rank", "qk_nope_head_dim", "v_head_dim"), 32),
    **dict.fromkeys(("linear_value_head_dim", "hidden_size_per_layer_input"), 32),
}
"""Sizes that blocks of 32 divide."""
_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "olmo3": "olmo2",
    "gpt_neox": "gptneox",
    "ministral3": "mistral3",
    "qwen2_moe": "qwen2moe",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
_HYBRID = ("qwen3next", "qwen35", "qwen35moe")
_RENAMED = {  # to what the `gguf` package knows
    r"e_score_correction_bias$": "e_score_correction.bias",
    r"dt_bias$": "dt_proj.bias",
    r"_proj_bias$": "_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
    r"model\.layers(\.\d+)\.router\.scale$": r"blk\1.ffn_gate_inp.scale",
    r"model\.layers(\.\d+)\.router\.per_expert_scale$": r"blk\1.ffn_down_exps.scale",
}
_STAY_FLOAT = ("ffn_gate_inp", "ssm_conv1d", ".bias")


def write_layout(name, folder, kind="F32", **changes):
    """Writes `model.gguf` into a checkpoint's folder, and returns transformers' model.

    `kind` is the type of the matrices, or a function that gives it for a name. Only those
    `changes` apply that the family has.
    """
    known = transformers.AutoConfig.for_model(name.partition(",")[0]).to_dict()
    changes = {key: value for key, value in changes.items() if key in known}
    model = families.write_with_model(name, folder, **CASES[name] | changes)
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for key, value in _options(config, architecture).items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    writer.add_tokenizer_model("none")
    for key, tensor in _tensors(model, architecture):
        stored, data = "F32", tensor.contiguous().numpy()
        if data.ndim > 1 and not any(part in key for part in _STAY_FLOAT):
            stored, data = encode(kind(key) if callable(kind) else kind, data)
        writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType[stored])
    finish(writer)
    return model


def _options(config, architecture):
    """By the names of `GGUFWriter`'s methods."""
    c = config.to_dict()
    rope = c["rope_parameters"].get("full_attention", c["rope_parameters"])
    head_dim = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    counts = (c.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    options = {
        "vocab_size": c["vocab_size"],
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size"),
        "head_count": c["num_attention_heads"],
        "head_count_kv": c.get("num_key_value_heads"),
        "key_length": c.get("head_dim"),
        "value_length": c.get("head_dim"),
        "layer_norm_rms_eps": c.get("rms_norm_eps"),
        "layer_norm_eps": c.get("layer_norm_eps"),
        "rope_freq_base": rope["rope_theta"],
        "rope_freq_base_swa": c["rope_parameters"].get("sliding_attention", {}).get("rope_theta"),
        "rope_dimension_count": None if rotated == head_dim else rotated,
        **_scaling(rope),
        "attn_logit_softcapping": c.get("attn_logit_softcapping"),
        "final_logit_softcapping": c.get("final_logit_softcapping"),
        "sliding_window": c.get("sliding_window") or None,
        "parallel_residual": c.get("use_parallel_residual"),
        "expert_count": next(filter(None, counts), None),
        "expert_used_count": c.get("num_experts_per_tok") or c.get("top_k_experts"),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
        "expert_group_count": c.get("n_group"),
        "expert_group_used_count": c.get("topk_group"),
        "expert_shared_count": c.get("n_shared_experts"),
        "expert_weights_scale": c.get("routed_scaling_factor"),
        "leading_dense_block_count": c.get("first_k_dense_replace"),
        "embedding_scale": c.get("embedding_multiplier"),
        "attention_scale": c.get("attention_multiplier"),
        "residual_scale": c.get("residual_multiplier"),
        "logit_scale": c.get("logits_scaling"),
        "attn_temperature_scale": rope.get("llama_4_scaling_beta"),
    }
    sliding = [kind == "sliding_attention" for kind in c.get("layer_types", ())]
    match architecture:
        case "olmo2":
            options["sliding_window_pattern"] = sliding or None
        case "gemma4":
            options |= _gemma4_options(config, sliding)
        case "phi3":
            options["sliding_window"] = c["sliding_window"] or 0
            options["rope_scaling_orig_ctx_len"] = original = c["original_max_position_embeddings"]
            if "long_factor" in rope:
                growth = math.log(c["max_position_embeddings"] / original, original)
                options["rope_scaling_attn_factors"] = math.sqrt(1 + growth)
        case "mistral3":
            options["rope_scaling_yarn_log_mul"] = rope["mscale_all_dim"]
        case "gpt-oss":
            options["expert_feed_forward_length"] = c["intermediate_size"]
        case "glm4moe":
            options["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID
            options["expert_weights_norm"] = c["norm_topk_prob"]
        case "deepseek2":
            options |= _latent_options(c, rope)
        case _ if architecture in _HYBRID:
            options |= _hybrid_options(c, architecture)
    return options


def _scaling(rope):
    if rope["rope_type"] not in ("linear", "yarn"):
        return {}
    is_yarn = rope["rope_type"] == "yarn"
    return {
        "rope_scaling_type": gguf.RopeScalingType(rope["rope_type"]),
        "rope_scaling_factor": rope["factor"],
        "rope_scaling_orig_ctx_len": rope["original_max_position_embeddings"] if is_yarn else None,
        "rope_scaling_yarn_attn_factor": rope.get("attention_factor"),
        "rope_scaling_yarn_beta_fast": rope.get("beta_fast"),
        "rope_scaling_yarn_beta_slow": rope.get("beta_slow"),
    }


def _gemma4_options(config, sliding):
    layers = list(config.per_layer_config)
    narrow, wide = layers[0].head_dim, layers[-1].head_dim
    doubled = [config.use_double_wide_mlp and mode == "reuse" for mode in config.kv_sharing_modes]
    sizes = ("key_length", "value_length", "rope_dimension_count")
    return {
        **dict.fromkeys(sizes, wide),
        **{f"{size}_swa": narrow for size in sizes},
        "head_count_kv": [layer.num_key_value_heads for layer in layers],
        "feed_forward_length": [config.intermediate_size * (1 + each) for each in doubled],
        "sliding_window_pattern": sliding,
        "shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
    }


def _latent_options(c, rope):
    return {
        "head_count_kv": 1,
        "q_lora_rank": c["q_lora_rank"],
        "kv_lora_rank": c["kv_lora_rank"],
        "key_length": c["kv_lora_rank"] + c["qk_rope_head_dim"],
        "value_length": c["kv_lora_rank"],
        "key_length_mla": c["qk_nope_head_dim"] + c["qk_rope_head_dim"],
        "value_length_mla": c["v_head_dim"],
        "rope_dimension_count": c["qk_rope_head_dim"],
        "rope_scaling_yarn_log_mul": 0.1 * rope["mscale_all_dim"],
        "expert_weights_norm": c["norm_topk_prob"] or None,
        "expert_gating_func": gguf.ExpertGatingFuncType(1 + (c["model_type"] == "deepseek_v3")),
    }


def _hybrid_options(c, architecture):
    return {
        "ssm_conv_kernel": c["linear_conv_kernel_dim"],
        "ssm_state_size": c["linear_key_head_dim"],
        "ssm_group_count": c["linear_num_key_heads"],
        "ssm_time_step_rank": c["linear_num_value_heads"],
        "ssm_inner_size": c["linear_num_value_heads"] * c["linear_value_head_dim"],
        "full_attention_interval": c["layer_types"].index("full_attention") + 1,
        "rope_dimension_sections": None if architecture == "qwen3next" else [11, 11, 10, 0],
    }


def _tensors(model, architecture):
    config, kinds = model.config, {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], config.num_hidden_layers)
    yield from _rope_tables(config.rope_parameters, config)
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        for part, data in _converted(name, tensor, config, architecture).items():
            yield names.get_name(part, (".weight", ".bias", ".scale")), data


def _rope_tables(rope, config):
    for length in ("long", "short") if "long_factor" in rope else ():
        yield f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"])
    if share := rope.get("full_attention", {}).get("partial_rotary_factor"):
        pairs = config.per_layer_config[-1].head_dim // 2
        yield "rope_freqs.weight", torch.where(torch.arange(pairs) < share * pairs, 1, 1e30)


def _converted(name, data, config, architecture):
    """The tensors that one of transformers becomes."""
    if ".linear_attn." in name:
        return _linear_attention(name, data, config, architecture)
    if name.endswith("norm.weight") and architecture in ("gemma", "gemma2", "gemma3", *_HYBRID):
        return {name: data + 1}
    if architecture in ("granite", "smollm3", "mistral3") and re.search(r"\.[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return {name: data.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)}
    if "query_key_value" in name:
        by_head = data.unflatten(0, (config.num_attention_heads, 3, -1))
        return {name: by_head.transpose(0, 1).flatten(0, 2)}
    if "kv_b_proj" in name:
        by_head = data.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if architecture == "gpt-oss" and ".experts." in name and name.endswith("weight"):
        data = data.mT
    if ".mlp.experts.gate_up" in name:
        halves = (data[:, 0::2], data[:, 1::2]) if architecture == "gpt-oss" else data.chunk(2, 1)
        return {
            name.replace("gate_up", "gate"): halves[0],
            name.replace("gate_up", "up"): halves[1],
        }
    return {name: data}


def _linear_attention(name, data, config, architecture):
    groups, module = config.linear_num_key_heads, name.split(".")[4]
    keys = groups * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    data = -data.exp() if module == "A_log" else data.flatten(1) if module == "conv1d" else data
    if module == "in_proj_qkvz":
        sizes = [size // groups for size in (keys, keys, values, values)]
        *qkv, z = (part.flatten(0, 1) for part in data.unflatten(0, (groups, -1)).split(sizes, 1))
        return {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
    if architecture == "qwen3next" or module == "norm":
        return {name: data}

    def tiled(rows):
        by_group = rows.unflatten(0, (groups, config.linear_num_value_heads // groups, -1))
        return by_group.transpose(0, 1).flatten(0, 2)

    if module in ("in_proj_qkv", "conv1d"):
        return {name: torch.cat([data[: 2 * keys], tiled(data[2 * keys :])])}
    return {name: tiled(data.T).T if module == "out_proj" else tiled(data)}
