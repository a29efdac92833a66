"""Perplexity, and KL divergence from the float model, for each scheme."""

import argparse
import tempfile
from pathlib import Path

import sharktank_like as stl
from sharktank_like.quantization.options import SCHEMES
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.support.files import read_text

WINDOW, WINDOWS = 512, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="the text to score, such as WikiText-2's raw test split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    args = parser.parse_args()

    text, baseline = read_text(args.text), open_engine(args.model, Placement())
    print("| Scheme | Perplexity | KL | Top-1 agreement |\n|---|---|---|---|")
    for scheme in args.schemes:
        with tempfile.TemporaryDirectory() as scratch:
            stl.build(args.model, Path(scratch, "bundle"), scheme=scheme)
            engine = open_engine(Path(scratch, "bundle"), Placement())
            result = measure_perplexity(engine, text, baseline, WINDOW, WINDOWS)
        figures = (
            f"{result.perplexity:.2f} | {result.kl_divergence:.4f} | {result.top1_agreement:.1%}"
        )
        print(f"| `{scheme}` | {figures} |", flush=True)


if __name__ == "__main__":
    main()
