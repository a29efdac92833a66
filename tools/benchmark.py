"""Measure a bundle's speed and its peak memory."""

import argparse
from dataclasses import asdict

from sharktank_like.building.measuring import BenchmarkOptions, benchmark
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.speed import CallSpeed
from sharktank_like.support.reporting import format_bytes
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    for flag, description in (
        ("--prompt-tokens", "tokens to prefill (default: 128), or a torch module's second axis"),
        ("--new-tokens", "tokens to decode (default: 64)"),
        ("--batch-size", "sequences to run together (default: 1, or as in a module's example)"),
        ("--repeats", "runs to take the median of (default: 5)"),
    ):
        parser.add_argument(flag, type=arguments.positive, metavar="N", help=description)
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    speed = benchmark(args.bundle, **arguments.given(args, BenchmarkOptions, Placement))
    if isinstance(speed, CallSpeed):
        shapes = ", ".join(f"{name} {list(shape)}" for name, shape in speed.shapes.items())
        lines = [f"a call       {speed.seconds_per_call * 1000:.2f} ms, on {shapes}"]
    else:
        prefill, decode = speed.prefill_tokens_per_second, speed.decode_tokens_per_second
        lines = [
            f"prefill      {prefill:.1f} tokens/s, over {speed.prompt_tokens}",
            f"decode       {decode:.1f} tokens/s, over {speed.new_tokens}",
        ]
    lines.append(f"peak memory  {format_bytes(speed.peak_memory_bytes)}")
    show(args, asdict(speed), "\n".join(lines))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
