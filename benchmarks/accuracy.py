"""Perplexity, KL divergence from the float model, and CPU time, for each scheme."""

import argparse
import json
import math
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.scheme_catalog import SCHEMES, parse_scheme
from sharktank_like.quantization.schemes import apply_scheme
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.support.files import read_text
from sharktank_like.support.flags import as_flags
from sharktank_like.support.reporting import format_bytes

WINDOW, WINDOWS, CALIBRATION_WINDOWS, GROUP_SIZE = 512, 8, 16, 64
TUNED = ("awq+gptq", "fp8", "fp8-static", "smoothquant")
CASES = {
    **{name: {"scheme": name} for name in SCHEMES},
    "smoothquant-static": {"scheme": "smoothquant", "static_activations": True},
    "fp8-cache": {"scheme": "fp8", "quantize_kv": "fp8"},
    "int8-cache": {"scheme": "int8", "quantize_kv": "int8"},
    **{name: {"scheme": name} for name in ("gptq+fp8", "smoothquant+gptq", "gptq+nvfp4")},
    **{f"{name}-tuned": {"scheme": name, "tune": True} for name in TUNED},
    "5-bits": {"scheme": "awq+gptq", "target_bits": 5},
    "own-samples": {"scheme": "awq+gptq", "calibration": None},
    "none": {"scheme": "none"},
}


class Remembered:
    """An engine that runs each call once: every case scores the same windows."""

    def __init__(self, engine) -> None:
        self._engine, self._scores, self._history = engine, {}, b""
        self.limits, self.tokenizer = engine.limits, engine.tokenizer
        self.checking = engine.checking

    def serving(self, identity):
        return nullcontext(self)

    def new_cache(self, page_count):
        self._history = b""
        return self._engine.new_cache(page_count)

    def run(self, call, cache):
        self._history += call.tokens.tobytes()
        if self._history not in self._scores:
            self._scores[self._history] = self._engine.run(call, cache)
        return self._scores[self._history]


def options_for(case: dict, calibration: str) -> QuantizeOptions:
    options = QuantizeOptions(**case)
    if options.rounds_layers and parse_scheme(case["scheme"]).is_grouped:
        options = replace(options, group_size=GROUP_SIZE)
    if not options.needs_calibration or "calibration" in case:
        return options
    sizes = {"calibration_samples": CALIBRATION_WINDOWS, "calibration_length": WINDOW}
    return replace(options, calibration=calibration, **sizes)


def bits_per_weight(dataset) -> float:
    """Of the blocks' matrices, scales included."""
    leaves = dataset.root_theta("blk").flatten().items()
    matrices = [leaf for name, leaf in leaves if name.endswith("weight") and len(leaf.shape) > 1]
    return 8 * sum(m.nbytes for m in matrices) / sum(math.prod(m.shape) for m in matrices)


def record(path: Path | None, name: str, row: dict) -> None:
    """Adds a line for `benchmarks.accuracy_plot`."""
    if path is not None:
        with path.open("a") as file:
            print(json.dumps({"name": name, **row}), file=file)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", help="the text to score, such as WikiText-2's raw test split")
    parser.add_argument("calibration", help="another text, such as its validation split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--record", type=Path, help="a JSON Lines file to add the results to")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--compiled", action="store_true", help="score bundles, not eager torch")
    parser.add_argument("--also", nargs="+", default=[], help="further texts to give the KL on")
    args = parser.parse_args()

    texts, dataset = list(map(read_text, [args.text, *args.also])), stl.load(args.model)
    baseline = Remembered(open_engine(dataset, Placement()))
    print(
        "| Flags | Size | Bits | Perplexity | KL | Top-1 | CPU-seconds |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for case in args.cases:
        options = options_for(CASES[case], args.calibration)
        with tempfile.TemporaryDirectory() as scratch:
            scored, start = Path(scratch, "model.irpa"), time.process_time()
            quantized = apply_scheme(dataset, options)
            quantized.save(scored)
            seconds = time.process_time() - start
            if args.compiled:
                stl.build(scored, scored := Path(scratch, "bundle"), scheme="none")
            engine = open_engine(scored, Placement())
            results = [measure_perplexity(engine, t, baseline, WINDOW, WINDOWS) for t in texts]
        flags = " ".join(flag for flag in as_flags(options) if "calibration" not in flag)
        result, bits = results[0], bits_per_weight(quantized)
        divergences = ", ".join(f"{each.kl_divergence:.4f}" for each in results)
        print(
            f"| `{flags}` | {format_bytes(quantized.nbytes)} | {bits:.2f} "
            f"| {result.perplexity:.2f} | {divergences} | {result.top1_agreement:.1%} "
            f"| {seconds:.0f} |",
            flush=True,
        )
        row = {"bits": bits, "kl": result.kl_divergence, "calibrated": options.needs_calibration}
        record(args.record, case, row)


if __name__ == "__main__":
    main()
