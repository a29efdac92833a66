"""Measure a bundle's prefill and decode speed, and its peak memory."""

import argparse
from dataclasses import asdict

from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_bundle
from sharktank_like.runtime.speed import measure_speed
from sharktank_like.support.reporting import format_bytes
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    for flag, default, description in (
        ("--prompt-tokens", None, "tokens to prefill (default: 128)"),
        ("--new-tokens", None, "tokens to decode (default: 64)"),
        ("--batch-size", 1, "sequences to run together (default: 1)"),
        ("--repeats", 5, "runs to take the median of (default: 5)"),
    ):
        parser.add_argument(
            flag, type=arguments.positive, default=default, metavar="N", help=description
        )
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    engine = open_bundle(Bundle(args.bundle), Placement(args.device, args.threads))
    speed = measure_speed(
        engine, args.prompt_tokens, args.new_tokens, args.batch_size, args.repeats
    )
    lines = [
        f"prefill      {speed.prefill_tokens_per_second:.1f} tokens/s, over {speed.prompt_tokens}",
        f"decode       {speed.decode_tokens_per_second:.1f} tokens/s, over {speed.new_tokens}",
        f"peak memory  {format_bytes(speed.peak_memory_bytes)}",
    ]
    show(args, asdict(speed), "\n".join(lines))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
