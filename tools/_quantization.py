"""The arguments that say how to quantize, which `build`, `quantize` and `export` share."""

import argparse

from sharktank_like.bundle.quantize_options import (
    DEFAULT_LENGTH,
    DEFAULT_SAMPLES,
    OWN_LENGTH,
    SLOW_SAMPLES,
)
from sharktank_like.bundle.scheme_catalog import CACHE_CODES, FORMATS, METHODS
from sharktank_like.tools._arguments import positive
from sharktank_like.tools._command import add_switch


def add_quantization(
    parser: argparse.ArgumentParser, default_scheme: str | None = None, *, per_layer: bool = False
) -> None:
    """`per_layer` leaves out the flags that concern the whole model."""
    group = parser.add_argument_group("quantization")
    schemes = "; ".join(f"{name}: {scheme.description}" for name, scheme in FORMATS.items())
    methods = ", ".join(f"{name} (alone: {usual})" for name, usual in METHODS.items())
    default = default_scheme or "fp8, or none for a source that is already quantized"
    group.add_argument(
        "--scheme",
        default=default_scheme,
        metavar="NAME",
        help=f"{schemes}; none: keep everything as it is stored. Join calibrated methods to one, "
        f"as in gptq+fp8: {methods} (default: {default})",
    )
    group.add_argument(
        "--exclude",
        action="append",
        metavar="PATTERN",
        help="leave these layers alone, such as blk.0, ffn_down or 'attn_[qk]'; repeatable",
    )
    group.add_argument(
        "--override",
        action="append",
        metavar="PATTERN=SCHEME",
        help="give these layers another scheme, such as ffn_down=int8; repeatable",
    )
    add_switch(group, "--quantize-head", "quantize the output head too, untying it if need be")
    group.add_argument(
        "--group-size",
        type=int,
        metavar="N",
        help="for int3 to int6: weights per scale, or -1 for one scale per channel "
        "(default: the largest of 128, 64 and 32 that divides a layer's input)",
    )
    add_switch(group, "--symmetric", "int3 to int6 without zero points")
    add_switch(group, "--static-activations", "int8 activations with a calibrated scale per tensor")
    if not per_layer:
        group.add_argument(
            "--quantize-kv", choices=CACHE_CODES, help="an 8-bit KV cache, with calibrated scales"
        )
        group.add_argument(
            "--target-bits",
            type=float,
            metavar="B",
            help="pick each layer's integers for the least KL at B bits a weight, scales included",
        )
        add_switch(group, "--tune", "go on to lower the whole model's KL; slow, and it resumes")
    group.add_argument(
        "--calibration",
        metavar="FILE",
        help="plain text, or JSON Lines with text, messages or input_ids "
        "(default: the model writes its own)",
    )
    group.add_argument(
        "--calibration-samples",
        type=positive,
        metavar="N",
        help=f"how many samples to take (default: {DEFAULT_SAMPLES}; {SLOW_SAMPLES} with no file, "
        "for sensitivity, and with --target-bits or --tune)",
    )
    group.add_argument(
        "--calibration-length",
        type=positive,
        metavar="N",
        help=f"the most tokens in a sample (default: {DEFAULT_LENGTH}; {OWN_LENGTH} with no file)",
    )
