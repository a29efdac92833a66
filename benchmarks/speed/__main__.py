"""Our tokens/s against llama.cpp's on the same GGUF, with the sides taking turns.

Install the peer from source, since ready-made builds may lack this processor's instructions:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python ".[benchmark]"

For a second peer, build the target llama-bench of github.com/ikawrakow/ik_llama.cpp, with
-DGGML_NATIVE=ON -DGGML_IQK_FA_ALL_QUANTS=OFF.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.speed import chart, limits, models
from benchmarks.speed.models import KINDS
from benchmarks.speed.runners import (
    Ours,
    Transformers,
    Work,
    fastest_ik_llama_cpp,
    fastest_llama_cpp,
    timed,
)

WORK = {
    Work("Decode", 32, 32): KINDS,
    Work("Prefill of 128", 128): KINDS,
    Work("Prefill of 1024", 1024): KINDS,
    Work("Decode after 2048", 2048, 32): ("Q8_0",),
    Work("Decode of 8", 32, 32, sequences=8): ("Q8_0",),
}
HEADER = """\
| Work | Weights | Ours | Over llama.cpp | Over ik_llama.cpp | Of the limit | Over `transformers` |
|---|---|---|---|---|---|---|"""
ROW = "| {work} | {kind} | {ours:.1f} | {ratio:.2f} | {over_ik} | {share:.0%} | {over_eager:.1f} |"


def measure(model: str, args: argparse.Namespace) -> Iterator[dict]:
    checkpoint, choices, threads = models.checkpoint(args.folder, model), {}, args.threads
    machine, eager = limits.Limits(args.folder, threads), Transformers(checkpoint, threads)
    for work, offered in WORK.items():
        kinds = [kind for kind in reversed(offered) if kind in args.kinds]
        if work.name not in args.work or not kinds:
            continue
        eager_speed = timed(eager, work)
        for path in dict.fromkeys(models.gguf_file(args.folder, model, kind) for kind in kinds):
            own = [kind for kind in kinds if models.gguf_file(args.folder, model, kind) == path]
            bundles = {kind: models.bundle(args.folder, model, kind) for kind in own}
            sides = {kind: Ours(bundle, threads) for kind, bundle in bundles.items()}
            sides["peer"] = peer = fastest_llama_cpp(path, work, threads, choices)
            if args.ik and work.sequences == 1:
                sides["ik"] = fastest_ik_llama_cpp(args.ik, path, work, threads)
            sides["limits"] = lambda _: machine.measure()
            turns = [{n: timed(side, work) for n, side in sides.items()} for _ in range(args.pairs)]
            peer.close()
            for kind, bundle in bundles.items():
                for turn in turns:
                    turn["most"] = limits.tokens_per_second(
                        work, bundle, checkpoint, turn["limits"]
                    )
                ours = median(turn[kind] for turn in turns)
                over = {
                    other: median(turn[kind] / turn[other] for turn in turns)
                    for other in turns[0].keys() & {"peer", "ik", "most"}
                }
                yield {
                    "model": model,
                    "work": work.name,
                    "kind": kind,
                    "ours": ours,
                    "ratio": over["peer"],
                    "over_ik": f"{over['ik']:.2f}" if "ik" in over else "",
                    "share": over["most"],
                    "over_eager": ours / eager_speed,
                    "turns": turns,
                    "flash": choices[work],
                }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    names = [work.name for work in WORK]
    parser.add_argument("folder", type=Path, help="keeps the models (18 GB) and the results")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=models.MODELS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--work", nargs="+", choices=names, default=names)
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()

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
