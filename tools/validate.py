"""Check a bundle, run by iree-run-module, against eager torch."""

import argparse

from sharktank_like.building.validating import validate_bundle
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show
from sharktank_like.tools._next_steps import suggest_running


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    parser.add_argument(
        "--dataset", metavar="SOURCE", help="the reference (default: the bundle's source)"
    )
    arguments.add_config(parser)
    arguments.add_lora(parser, "the reference")
    add_switch(parser, "--self-check", "needs no source: compare with what validation recorded")
    arguments.add_prompts(parser, "what to validate on")
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    report = validate_bundle(
        args.bundle,
        dataset=arguments.with_config(args, args.dataset),
        lora=args.lora,
        prompt=arguments.prompt_of(args.prompt),
        self_check=args.self_check,
        device=args.device,
        threads=args.threads,
    )
    show(args, report.to_json(), str(report))
    suggest_running(Bundle(args.bundle), Placement(args.device, args.threads))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
