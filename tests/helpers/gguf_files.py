"""Each family as a GGUF file."""

from benchmarks.write_gguf import write_model
from tests.helpers import families

AS_PUBLISHED = {  # GGUF has no record of these options
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen2, yarn": {},
    "qwen3": {},
    "mixtral": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "llama4_text": {
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "attn_scale": 0.1,
    },
    "gpt2": {},
    "gptj": {},
    "bloom": {},
    "falcon": {},
    "falcon, new decoder": {"bias": False},
    "qwen": {},
    "baichuan, 1, 7B": {"num_hidden_layers": 32},
    "internlm2": {},
}


def write_family(name, folder, kind="F32", **changes):
    """Writes `model.gguf` into a checkpoint's folder, and returns transformers' model."""
    model = families.write_with_model(name, folder, **AS_PUBLISHED.get(name, {}) | changes)
    architecture = name.partition(",")[0] if name in families.LOOKALIKES else None
    write_model(model, folder, folder / "model.gguf", kind, architecture=architecture)
    return model
