"""Our tokens/s against llama.cpp's, interleaved in one run, each through its Python API.

Install the peer from source, since ready-made builds may lack this processor's instructions:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import llama_cpp
import numpy as np

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.checkpoints.hub import download

Stream = Callable[[list[int]], Iterator[int]]

PROMPT_TOKENS, NEW_TOKENS = 128, 64


def time_once(stream: Stream, prompt: list[int]) -> tuple[float, float]:
    """Prefill and decode tokens/s. Prefill ends when the first token arrives."""
    time.sleep(0.2)  # lets the other side's threads stop spinning
    start = time.perf_counter()
    arrivals = [time.perf_counter() for _ in islice(stream(prompt), NEW_TOKENS + 1)]
    return len(prompt) / (arrivals[0] - start), NEW_TOKENS / (arrivals[-1] - arrivals[0])


def open_peer(path: Path, threads: int) -> Stream:
    peer = llama_cpp.Llama(
        str(path),
        n_ctx=512,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        verbose=False,
    )

    def stream(prompt: list[int]) -> Iterator[int]:
        peer.reset()
        tokens = prompt
        while True:  # greedy, without the cost of its sampler chain
            peer.eval(tokens)
            logits = np.ctypeslib.as_array(
                llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),)
            )
            tokens = [int(logits.argmax())]
            yield tokens[0]

    return stream


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        gguf_file, bundle = Path(scratch, "f16.gguf"), Path(scratch, "fp8")
        write_gguf(download(args.model), gguf_file)
        stl.build(args.model, bundle, scheme="fp8")
        llm, theirs = stl.LLM(bundle, threads=args.threads), open_peer(gguf_file, args.threads)

        def ours(prompt: list[int]) -> Iterator[int]:
            return llm.stream(prompt, max_new_tokens=NEW_TOKENS + 1, ignore_eos=True)

        prompts = np.random.default_rng(0).integers(100, 30000, (args.pairs + 1, PROMPT_TOKENS))
        _, *pairs = [(time_once(ours, p), time_once(theirs, p)) for p in prompts.tolist()]

    print("| Work | Ours, fp8 | llama.cpp, f16 | Ratio |\n|---|---|---|---|")
    for index, work in enumerate((f"Prefill of {PROMPT_TOKENS}", "Decode")):
        speeds = [statistics.median(pair[side][index] for pair in pairs) for side in (0, 1)]
        ratio = statistics.median(a[index] / b[index] for a, b in pairs)
        print(f"| {work} | {speeds[0]:.0f} | {speeds[1]:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
