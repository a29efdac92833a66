"""The newer kinds of layer against llama.cpp: a few random blocks of a published model's shape."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed import models
from benchmarks.speed.runners import CONTEXT, Ours, Work, fastest_llama_cpp, timed
from tests.helpers.gguf_layouts import write_layout

_COMMON = {"vocab_size": 4096, "max_position_embeddings": CONTEXT}
_DEEPSEEK = {
    "hidden_size": 2048,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,  # llama.cpp allows a model to lack it only at the published depth
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 16,
    "num_experts_per_tok": 6,
    "n_group": 1,
    "topk_group": 1,
}
_GPT_OSS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 2,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
}
_QWEN = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "head_dim": 256,
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 16),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
}
_GEMMA = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), 256),
    "sliding_window": 512,
}
SHAPES = {
    "DeepSeek-V2-Lite": ("deepseek_v2", _DEEPSEEK),
    "gpt-oss-20b": ("gpt_oss", _GPT_OSS),
    "Qwen3.5-0.8B": ("qwen3_5_text", _QWEN),
    "Gemma-3-1B": ("gemma3_text", _GEMMA),
}
WORK = (
    Work("Decode", 32, 32),
    Work("Decode after 2048", 2048, 32),
    Work("Prefill of 128", 128),
    Work("Prefill of 1024", 1024),
)


def gguf_file(folder: Path, shape: str) -> Path:
    """In Q8_0, but for gpt-oss's experts, which are published in MXFP4."""
    path, (family, sizes) = folder / f"{shape}-Q8_0.gguf", SHAPES[shape]

    def kind(name: str) -> str:
        return "MXFP4" if family == "gpt_oss" and "_exps" in name else "Q8_0"

    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            write_layout(family, Path(scratch), kind, **_COMMON, **sizes)
            Path(scratch, "model.gguf").rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the models (3 GB)")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    print("| Blocks of |", " | ".join(work.name for work in WORK), "|")
    for shape in args.shapes:
        path, cells = gguf_file(args.folder, shape), []
        ours = Ours(models.bundle(args.folder, shape, "Q8_0"), args.threads)
        for work in WORK:
            peer = fastest_llama_cpp(path, work, args.threads, {})
            rounds = [(timed(ours, work), timed(peer, work)) for _ in range(args.rounds)]
            peer.close()
            speed, ratio = median(a for a, _ in rounds), median(a / b for a, b in rounds)
            cells.append(f"{ratio:.2f} ({speed:.0f})")
        print(f"| {shape} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
