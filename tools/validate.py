"""Check a bundle, run by iree-run-module, against eager torch."""

import argparse

from sharktank_like.export.bundle import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.support.errors import ValidationError
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    parser.add_argument(
        "--dataset", metavar="SOURCE", help="the reference (default: the bundle's source)"
    )
    arguments.add_config(parser)
    arguments.add_prompts(parser, "what to validate on")
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.runtime.validation.bundles import validate_bundle
    from sharktank_like.runtime.validation.reference import find_reference
    from sharktank_like.runtime.validation.scenario import choose_prompt

    bundle, placement = Bundle(args.bundle), Placement(args.device, args.threads)
    bundle.require_compiled()
    prompt = choose_prompt(bundle, arguments.prompt_of(args.prompt))
    reference = find_reference(bundle, arguments.with_config(args, args.dataset))
    report = validate_bundle(bundle, reference, prompt, placement)
    if not report.passed:
        raise ValidationError(f"{args.bundle} failed validation", report)
    show(args, report.to_json(), str(report))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
