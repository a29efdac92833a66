"""Measure a bundle's prefill and decode speed, and its peak memory."""

import argparse
from dataclasses import asdict

from sharktank_like.building.measuring import BenchmarkOptions, benchmark
from sharktank_like.runtime.devices import Placement
from sharktank_like.support.reporting import format_bytes
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    for flag, description in (
        ("--prompt-tokens", "tokens to prefill (default: 128)"),
        ("--new-tokens", "tokens to decode (default: 64)"),
        ("--batch-size", "sequences to run together (default: 1)"),
        ("--repeats", "runs to take the median of (default: 5)"),
    ):
        parser.add_argument(flag, type=arguments.positive, metavar="N", help=description)
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    speed = benchmark(args.bundle, **arguments.given(args, BenchmarkOptions, Placement))
    lines = [
        f"prefill      {speed.prefill_tokens_per_second:.1f} tokens/s, over {speed.prompt_tokens}",
        f"decode       {speed.decode_tokens_per_second:.1f} tokens/s, over {speed.new_tokens}",
        f"peak memory  {format_bytes(speed.peak_memory_bytes)}",
    ]
    show(args, asdict(speed), "\n".join(lines))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
