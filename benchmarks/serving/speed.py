"""Our server beside llama.cpp's, on one Q8_0 file of SmolLM2-135M."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import sharktank_like as stl
from benchmarks.serving.clients import OURS, Server, started
from benchmarks.write_gguf import write_gguf
from sharktank_like.checkpoints.hf.hub import download

LENGTHS, NEW_TOKENS, CLIENTS, PREFIX = (16, 32, 64, 96, 128, 192, 256, 512), 128, 8, 1500
_random = np.random.default_rng(0)

Writer = Callable[[list[int], int], object]


def fresh(length: int) -> list[int]:
    """Random, so that no cache knows it."""
    return _random.integers(100, 40000, length).tolist()


def rate(write: Writer, clients: int, rounds: int) -> float:
    """New tokens a second, prompts included."""
    prompts = [fresh(LENGTHS[3 * n % len(LENGTHS)]) for n in range(rounds * len(LENGTHS))]
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(lambda prompt: write(prompt, NEW_TOKENS), prompts))
    return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)


def rates_in_turn(*writers: Writer) -> list[float]:
    """With one client. They take turns at each prompt, as the machine drifts a lot."""
    seconds = np.zeros(len(writers))
    for length in LENGTHS:
        for number in _random.permutation(len(writers)):
            prompt, start = fresh(length), time.perf_counter()
            writers[number](prompt, NEW_TOKENS)
            seconds[number] += time.perf_counter() - start
    return (len(LENGTHS) * NEW_TOKENS / seconds).tolist()


def first_tokens(server: Server) -> tuple[float, float]:
    """Milliseconds for a new prefix, and for the same with another ending."""
    prefix, times = fresh(PREFIX), []
    for _ in range(2):
        start = time.perf_counter()
        server.text(prefix + fresh(16), 1)
        times.append(1000 * (time.perf_counter() - start))
    return times[0], times[1]


def prepare(folder: Path, programs: Path) -> tuple[Path, Path]:
    floats, quantized, bundle = (folder / name for name in ("f16.gguf", "q8_0.gguf", "bundle"))
    if not bundle.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_gguf(download("HuggingFaceTB/SmolLM2-135M-Instruct"), floats)
        command = [programs / "llama-quantize", floats, quantized, "Q8_0"]
        subprocess.run(command, check=True, capture_output=True)
        stl.build(quantized, bundle)
    return quantized, bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the bundle for another run")
    parser.add_argument("programs", type=Path, help="has llama-server and llama-quantize")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    quantized, bundle = prepare(args.folder, args.programs)
    peer = args.programs / "llama-server", "-m", quantized, "-np", CLIENTS, "-c", CLIENTS * 2048
    peer += "-t", 2, "--cache-ram", 0  # it would copy each finished prompt's cache aside
    llm, results = stl.LLM(bundle), dict[str, list[float]]()

    def directly(prompt: list[int], count: int) -> object:
        return llm.generate(prompt, max_new_tokens=count, ignore_eos=True)

    with ExitStack() as stack:
        ours = stack.enter_context(started(*OURS, bundle))
        peers = [stack.enter_context(started(*peer, "-fa", flash)) for flash in ("on", "off")]
        trials = {server: rate(server.text, CLIENTS, 1) for server in (ours, *peers)}
        theirs = max(peers, key=trials.__getitem__)
        print(f"llama-server, with flash attention on and off: {[trials[p] for p in peers]}")
        works = {
            "Ours, 8 clients": partial(rate, ours.text, CLIENTS, 2),
            "llama-server, 8 clients": partial(rate, theirs.text, CLIENTS, 2),
            "llama-server, 1 client": partial(rate, theirs.text, 1, 1),
        }
        for _ in range(args.rounds):
            figures = {name: work() for name, work in works.items()}
            figures["Ours, 1 client"], figures["LLM.generate"] = rates_in_turn(ours.text, directly)
            figures["Uncached, ms"], figures["Cached, ms"] = first_tokens(ours)
            for name, figure in figures.items():
                results.setdefault(name, []).append(figure)
    for name, own in results.items():
        print(f"| {name} | {statistics.median(own):.1f} |")
    for above, below in (
        ("Ours, 8 clients", "llama-server, 8 clients"),
        ("Ours, 8 clients", "Ours, 1 client"),
        ("Ours, 1 client", "LLM.generate"),
        ("Cached, ms", "Uncached, ms"),
    ):
        ratios = np.divide(results[above], results[below])
        print(f"| {above} over {below} | {np.median(ratios):.3f} | {ratios.round(3)} |")


if __name__ == "__main__":
    main()
