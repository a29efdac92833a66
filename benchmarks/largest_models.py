"""Time and memory to export and compile the largest models, from their configs alone."""

import argparse
import json
import os
import sys
from pathlib import Path

from benchmarks.real_size import measure


def _yarn(factor: float, **options: object) -> dict[str, object]:
    common = {"rope_type": "yarn", "original_max_position_embeddings": 4096}
    return common | {"factor": factor, "beta_fast": 32, "beta_slow": 1} | options


LLAMA_405B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rope_scaling": _yarn(40.0, mscale=1.0, mscale_all_dim=1.0),
}
GPT_OSS_120B = {
    "model_type": "gpt_oss",
    "dtype": "bfloat16",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000.0,
    "rope_scaling": _yarn(32.0, truncate=False),
}
_EIGHT = "--tensor-parallelism-size=8"
CASES = {
    "gpt-oss-120b": (GPT_OSS_120B, ["--scheme=mxfp4", "--target=mi300x"]),
    "deepseek-v3": (DEEPSEEK_V3, ["--scheme=fp8-block", "--target=h200", _EIGHT]),
    "llama-405b": (LLAMA_405B, ["--scheme=fp8", "--target=gfx950", _EIGHT]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    os.environ["TRITON_CACHE_DIR"] = str(args.folder / "triton")  # so that no kernel is cached
    ours = sys.executable, "-m", "sharktank_like"
    for name in args.cases:
        (config, flags), path, out = CASES[name], args.folder / f"{name}.json", args.folder / name
        path.write_text(json.dumps(config))
        measure(f"Export {name}", *ours, "export", path, "-o", out, "--shapes-only", *flags)
        measure(f"Compile {name}", *ours, "compile", out)


if __name__ == "__main__":
    main()
