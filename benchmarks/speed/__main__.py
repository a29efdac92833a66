"""Our tokens/s against llama.cpp's on the same GGUF, with the sides taking turns.

Install the peer from source, since ready-made builds may lack this processor's instructions:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python ".[benchmark]"
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import llama_cpp

from benchmarks.speed import chart, limits, models
from benchmarks.speed.runners import LlamaCpp, Ours, Transformers, Work

KINDS = ("f16", "fp8", "Q8_0", "Q4_0", "Q4_K_M")
WORK = {
    Work("Decode", 32, 32): KINDS,
    Work("Prefill of 128", 128): KINDS,
    Work("Prefill of 1024", 1024): KINDS,
    Work("Decode after 2048", 2048, 32): ("Q8_0",),
    Work("Decode of 8", 32, 32, sequences=8): ("Q8_0",),
}
HEADER = """\
| Work | Weights | Ours | llama.cpp | Ratio | Of the limit | Over `transformers` |
|---|---|---|---|---|---|---|"""
ROW = (
    "| {work} | {kind} | {ours:.1f} | {theirs:.1f} | {ratio:.2f} | {share:.0%} | {over_eager:.1f} |"
)


@llama_cpp.llama_log_callback
def _silence(level, text, data) -> None:
    pass


def timed(side: Callable[[Work], float], work: Work) -> float:
    time.sleep(0.1)  # lets the other side's threads stop spinning
    return side(work)


def fastest_peer(path: Path, work: Work, threads: int, choices: dict[Work, bool]) -> LlamaCpp:
    """Flash attention helps with some work and not with other, so each kind of work tries both."""
    if work in choices:
        return LlamaCpp(path, threads, work.sequences, choices[work])
    peers = {flash: LlamaCpp(path, threads, work.sequences, flash) for flash in (True, False)}
    choices[work] = max(peers, key=lambda flash: timed(peers[flash], work))
    peers[not choices[work]].close()
    return peers[choices[work]]


def measure(model: str, args: argparse.Namespace) -> Iterator[dict]:
    checkpoint, choices = models.checkpoint(args.folder, model), {}
    machine, eager = (
        limits.Limits(args.folder, args.threads),
        Transformers(checkpoint, args.threads),
    )
    for work, offered in WORK.items():
        kinds = [kind for kind in reversed(offered) if kind in args.kinds]
        if work.name not in args.work or not kinds:
            continue
        eager_speed = timed(eager, work)
        for path in dict.fromkeys(models.gguf_file(args.folder, model, kind) for kind in kinds):
            own = [kind for kind in kinds if models.gguf_file(args.folder, model, kind) == path]
            bundles = {kind: models.bundle(args.folder, model, kind) for kind in own}
            sides = {kind: Ours(bundle, args.threads) for kind, bundle in bundles.items()}
            peer, before = fastest_peer(path, work, args.threads, choices), machine.measure()
            sides["peer"] = peer
            turns = [{n: timed(side, work) for n, side in sides.items()} for _ in range(args.pairs)]
            peak = tuple(map(max, before, machine.measure()))
            peer.close()
            for kind, bundle in bundles.items():
                ours = median(turn[kind] for turn in turns)
                yield {
                    "model": model,
                    "work": work.name,
                    "kind": kind,
                    "ours": ours,
                    "theirs": median(turn["peer"] for turn in turns),
                    "ratio": median(turn[kind] / turn["peer"] for turn in turns),
                    "share": ours / limits.tokens_per_second(work, bundle, checkpoint, peak),
                    "over_eager": ours / eager_speed,
                    "limits": peak,
                    "flash": choices[work],
                }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [work.name for work in WORK]
    parser.add_argument("folder", type=Path, help="keeps the models (14 GB) and the results")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--work", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()

    llama_cpp.llama_log_set(_silence, None)
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for model in args.models:
        print(f"\n{model}\n\n{HEADER}")
        for row in measure(model, args):
            print(ROW.format(**row), flush=True)
            rows.append(row)
            (args.folder / "results.json").write_text(json.dumps(rows, indent=1))
    chart.draw(rows, args.folder / "speed.svg")


if __name__ == "__main__":
    main()
