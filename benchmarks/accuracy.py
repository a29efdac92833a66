"""Perplexity, KL divergence from the float model, and CPU time, for each scheme."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.scheme_catalog import INT4, SCHEMES
from sharktank_like.quantization.schemes import apply_scheme
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.perplexity import measure_perplexity
from sharktank_like.support.files import read_text
from sharktank_like.support.flags import as_flags
from sharktank_like.support.reporting import format_bytes

WINDOW, WINDOWS, CALIBRATION_WINDOWS, GROUP_SIZE = 512, 8, 16, 64
CASES = {
    **{name: {"scheme": name} for name in SCHEMES},
    "smoothquant-static": {"scheme": "smoothquant", "static_activations": True},
    "fp8-cache": {"scheme": "fp8", "quantize_kv": "fp8"},
    "int8-cache": {"scheme": "int8", "quantize_kv": "int8"},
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
    scheme, options = SCHEMES.get(case["scheme"]), dict(case)
    if scheme and scheme.codes == INT4:
        options["group_size"] = GROUP_SIZE
    if "quantize_kv" in case or (scheme and scheme.needs_calibration):
        options["calibration"] = calibration
        options["calibration_samples"], options["calibration_length"] = CALIBRATION_WINDOWS, WINDOW
    return QuantizeOptions(**options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="the text to score, such as WikiText-2's raw test split")
    parser.add_argument("calibration", help="another text, such as its validation split")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--compiled", action="store_true", help="score bundles, not eager torch")
    args = parser.parse_args()

    text, dataset = read_text(args.text), stl.load(args.model)
    baseline = Remembered(open_engine(dataset, Placement()))
    print("| Flags | Size | Perplexity | KL | Top-1 | CPU-seconds |\n|---|---|---|---|---|---|")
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
            result = measure_perplexity(engine, text, baseline, WINDOW, WINDOWS)
        flags = " ".join(flag for flag in as_flags(options) if "calibration" not in flag)
        print(
            f"| `{flags}` | {format_bytes(quantized.nbytes)} | {result.perplexity:.2f} "
            f"| {result.kl_divergence:.4f} | {result.top1_agreement:.1%} | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
