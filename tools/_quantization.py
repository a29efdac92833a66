"""The arguments that say how to quantize, which `build`, `quantize` and `export` share."""

import argparse

from sharktank_like.bundle.quantize_options import DEFAULT_LENGTH, DEFAULT_SAMPLES
from sharktank_like.bundle.scheme_catalog import CACHE_CODES, SCHEME_NAMES, SCHEMES
from sharktank_like.tools._arguments import positive
from sharktank_like.tools._command import add_switch


def add_quantization(parser: argparse.ArgumentParser, default_scheme: str | None = None) -> None:
    group = parser.add_argument_group("quantization")
    schemes = "; ".join(f"{name}: {scheme.description}" for name, scheme in SCHEMES.items())
    default = default_scheme or "fp8, or none for a source that is already quantized"
    group.add_argument(
        "--scheme",
        choices=SCHEME_NAMES,
        default=default_scheme,
        metavar="NAME",
        help=f"{schemes}; none: keep everything as it is stored (default: {default})",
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
        help="4-bit weights per scale, or -1 for one scale per channel "
        "(default: the largest of 128, 64 and 32 that divides a layer's input)",
    )
    add_switch(group, "--symmetric", "4-bit weights without zero points")
    add_switch(group, "--static-activations", "smoothquant with a calibrated scale per tensor")
    group.add_argument(
        "--quantize-kv", choices=CACHE_CODES, help="an 8-bit KV cache, with calibrated scales"
    )
    group.add_argument(
        "--calibration",
        metavar="FILE",
        help="plain text, or JSON Lines with text, messages or input_ids",
    )
    group.add_argument(
        "--calibration-samples",
        type=positive,
        metavar="N",
        help=f"how many samples to take from it (default: {DEFAULT_SAMPLES})",
    )
    group.add_argument(
        "--calibration-length",
        type=positive,
        metavar="N",
        help=f"the most tokens in a sample (default: {DEFAULT_LENGTH})",
    )
