"""Options of Llama, for `write_llama`."""

import torch

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 500.0,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
VARIANTS = {
    "grouped queries and biases": {},
    "plain": {"num_key_value_heads": 6, "attention_bias": False, "mlp_bias": False},
    "tied": {"tie_word_embeddings": True},
    "own head size": {"head_dim": 20},
    "head size 100": {"hidden_size": 200, "num_attention_heads": 2, "intermediate_size": 8640},
    "linear rope": {"rope_parameters": LINEAR_ROPE},
    "llama 3 rope": {"rope_parameters": LLAMA3_ROPE},
    "gelu": {"hidden_act": "gelu"},
    "tanh gelu": {"hidden_act": "gelu_pytorch_tanh"},
    "relu": {"hidden_act": "relu"},
    "many files": {"shard_size": "50KB"},
    "bfloat16": {"dtype": torch.bfloat16},
}
