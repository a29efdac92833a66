"""How llama.cpp's converter lays out the families that have more than Llama has."""

_GEMMA = {"query_pre_attn_scalar": 16}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 10}
CASES = {  # GGUF has no record of these options
    "gemma": {},
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "gemma4_text": {"vocab_size_per_layer_input": 301},
    "gemma4_text, experts, keys as values": {},
    "phi3": {},
    "phi3, longrope on a part, tied": {},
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
    "qwen3_next": {},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
}
