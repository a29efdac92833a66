"""The perplexity of compiled, unquantized GPT-2, against the published figure for WikiText-2."""

import argparse
import tempfile
from pathlib import Path

import sharktank_like as stl
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.support.files import read_text

MODEL, WINDOW, PUBLISHED = "openai-community/gpt2", 1024, 29.94


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="WikiText-2's raw test split, its rows joined by two newlines")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()

    text = read_text(args.text)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "bundle")
        print(stl.build(MODEL, bundle, scheme="none", threads=args.threads), flush=True)
        engine = open_engine(bundle, Placement(threads=args.threads))
        result = measure_perplexity(engine, text, window=WINDOW)
    print(f"{result.tokens} tokens in {result.windows} windows")
    print(f"perplexity {result.perplexity:.3f}; published: {PUBLISHED}")


if __name__ == "__main__":
    main()
