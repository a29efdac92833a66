"""A bundle's peak memory while generating, and its decode time against the page pool's size."""

import argparse
import re
import statistics
import time
from pathlib import Path

from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.calls import Call, Engine, Span, pages_for
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import LLM

NEW_TOKENS, POOLS, PAIRS = 64, (4, 4096), 5


def peak_bytes() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def seconds_per_token(engine: Engine, page_count: int) -> float:
    cache, pages = engine.new_cache(page_count), [page_count - 1, 1]
    start = time.perf_counter()
    for at in range(engine.limits.stride):
        engine.run(Call.of("decode", [Span([at], at, pages)], 1, engine.limits.stride), cache)
    return (time.perf_counter() - start) / engine.limits.stride


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Bundle, help="for one CPU device, with a 16-bit cache")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    args = parser.parse_args()

    manifest, interpreter = args.bundle.manifest, peak_bytes()
    LLM(args.bundle.folder).generate(
        [1] * args.prompt_tokens, max_new_tokens=NEW_TOKENS, ignore_eos=True
    )
    (device,) = manifest.devices
    pages = pages_for(args.prompt_tokens + NEW_TOKENS, manifest.options.block_seq_stride)
    needed = (args.bundle.folder / device.archive).stat().st_size + pages * device.page_elements * 2
    print(f"peak memory over weights plus cache: {(peak_bytes() - interpreter) / needed:.2f}")

    engine = CompiledEngine(args.bundle, Placement())
    _warm_up, *pairs = ([seconds_per_token(engine, n) for n in POOLS] for _ in range(1 + PAIRS))
    ratio = statistics.median(large / small for small, large in pairs)
    print(f"time per token with {POOLS[1]} pages over {POOLS[0]}: {ratio:.2f}")


if __name__ == "__main__":
    main()
