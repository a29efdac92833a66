"""Our tokens/s over those of another version of this project, with the two taking turns.

Each version exports, compiles and times its own bundles, through the command line.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.speed import models
from benchmarks.speed.runners import CONTEXT

HERE = Path(__file__).parents[2]
PROMPT_TOKENS, NEW_TOKENS = 128, 32


def run(checkout: Path, *arguments: object) -> str:
    """`python -m` prefers the package in the working directory to the installed one."""
    command = [sys.executable, "-m", "sharktank_like", *map(str, arguments)]
    done = subprocess.run(command, cwd=checkout, stdout=subprocess.PIPE, text=True, check=True)
    return done.stdout


def build(checkout: Path, source: Path, kind: str, bundle: Path) -> None:
    scheme = ["fp8", "--quantize-head"] if kind == "fp8" else ["none"]
    sizes = ["--bs-decode", 1, "--max-seq-len", CONTEXT]
    run(checkout, "export", source, "-o", bundle, "--scheme", *scheme, *sizes)
    run(checkout, "compile", bundle)


def measure(checkout: Path, bundle: Path, threads: int) -> dict[str, float]:
    sizes = ["--prompt-tokens", PROMPT_TOKENS, "--new-tokens", NEW_TOKENS, "--repeats", 3]
    return json.loads(run(checkout, "benchmark", bundle, *sizes, "--threads", threads, "--json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the models")
    parser.add_argument("checkout", type=Path, help="the other version's source")
    parser.add_argument("--model", choices=models.MODELS, default=models.MODELS[0])
    parser.add_argument("--kinds", nargs="+", choices=models.KINDS, default=models.KINDS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=5)
    args = parser.parse_args()
    if not (args.checkout / "sharktank_like").is_dir():
        parser.error(f"{args.checkout} has no folder sharktank_like")

    args.folder.mkdir(parents=True, exist_ok=True)
    print(f"| Weights | Decode | Prefill of {PROMPT_TOKENS} |\n|---|---|---|")
    for kind in args.kinds:
        source = models.gguf_file(args.folder, args.model, kind).resolve()
        # A kept bundle would hide a later change to either version.
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
            build(HERE, source, kind, ours)
            build(args.checkout, source, kind, theirs)
            pairs = [
                (measure(HERE, ours, args.threads), measure(args.checkout, theirs, args.threads))
                for _ in range(args.pairs)
            ]
        decode, prefill = (
            median(own[speed] / other[speed] for own, other in pairs)
            for speed in ("decode_tokens_per_second", "prefill_tokens_per_second")
        )
        print(f"| {kind} | {decode:.2f} | {prefill:.2f} |", flush=True)


if __name__ == "__main__":
    main()
