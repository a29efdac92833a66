"""Decode time with 2 of 16 experts against 2 of 4. Only the chosen ones should cost anything."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import sharktank_like as stl
from sharktank_like.runtime.calls import Call, Engine, Span, pages_for
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine

EXPERT_COUNTS, STEPS, PAIRS = (4, 16), 64, 9
# Nearly all the weights are in the experts, and even 4 of them per layer outgrow a CPU's cache.
SIZES = {
    "vocab_size": 1024,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
}


def build(folder: Path, expert_count: int, scheme: str) -> Path:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(num_local_experts=expert_count, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.get_input_embeddings().weight.data.normal_()  # so that each token routes its own way
    model.save_pretrained(folder / "checkpoint")
    del model
    stl.build(folder / "checkpoint", folder / "bundle", scheme=scheme)
    return folder / "bundle"


def seconds_per_token(engine: Engine, seed: int) -> float:
    """On random tokens: a random model's own would repeat, and keep its experts in the cache."""
    tokens = np.random.default_rng(seed).integers(0, SIZES["vocab_size"], STEPS).tolist()
    stride = engine.limits.stride
    pages = list(range(1, 1 + pages_for(STEPS, stride)))
    calls = [Call.of("decode", [Span([t], at, pages)], 1, stride) for at, t in enumerate(tokens)]
    cache, start = engine.new_cache(1 + len(pages)), time.perf_counter()
    for call in calls:
        engine.run(call, cache)
    return (time.perf_counter() - start) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheme", default="fp8")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        bundles = [build(Path(scratch, str(n)), n, args.scheme) for n in EXPERT_COUNTS]
        engines = [open_engine(bundle, Placement(threads=args.threads)) for bundle in bundles]
        _warm_up, *pairs = (
            [seconds_per_token(engine, seed) for engine in engines] for seed in range(1 + PAIRS)
        )
    for count, times in zip(EXPERT_COUNTS, zip(*pairs, strict=True), strict=True):
        print(f"2 of {count} experts: {statistics.median(times) * 1e3:.2f} ms per token")
    print(f"ratio: {statistics.median(many / few for few, many in pairs):.2f}")


if __name__ == "__main__":
    main()
