"""What the tests of calibration share."""

import json

import torch

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.scheme_catalog import SCHEMES
from sharktank_like.quantization import fitting
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.schemes import apply_scheme
from tests.helpers.common import random_tokens

CALIBRATED = [name for name, scheme in SCHEMES.items() if scheme.needs_calibration]
IN_BLOCKS = [name for name in SCHEMES if "fp4" in name or name == "fp8-block"]
SAMPLES = [random_tokens(length, seed) for seed, length in enumerate((100, 100, 100, 37))]


def write_samples(folder, samples=SAMPLES):
    """Returns the keywords that calibrate on them."""
    path = folder / "samples.jsonl"
    path.write_text("".join(json.dumps({"input_ids": tokens}) + "\n" for tokens in samples))
    return {"calibration": path, "calibration_samples": len(samples)}


def quantize_with_report(source, scheme, **options):
    report = QuantizationReport()
    return apply_scheme(stl.load(source), QuantizeOptions(scheme, **options), report), report


def skip_rounding(monkeypatch):
    """Leaves only the rescaling."""

    def keep(self, weight, observed, factors):
        return {"weight": stl.PrimitiveTensor(weight)}

    monkeypatch.setattr(fitting.NodeFitter, "fit", keep)


def logits(source, tokens=SAMPLES[-1]):
    return stl.LLM(source).logits(tokens)


def kl_between(source, quantized, samples):
    models = stl.LLM(source), stl.LLM(quantized)
    exact, got = (torch.cat([*map(llm.logits, samples)]).log_softmax(-1) for llm in models)
    return float((exact.exp() * (exact - got)).sum(-1).mean())
