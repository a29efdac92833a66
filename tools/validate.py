"""Check a bundle, run by iree-run-module, against eager torch."""

import argparse

from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.support.errors import InputError, ValidationError
from sharktank_like.support.reporting import notice
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show
from sharktank_like.tools._next_steps import suggest_running
from sharktank_like.validation.report import Report
from sharktank_like.validation.self_check import SelfCheck, check_by_itself


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a compiled bundle")
    parser.add_argument(
        "--dataset", metavar="SOURCE", help="the reference (default: the bundle's source)"
    )
    arguments.add_config(parser)
    add_switch(parser, "--self-check", "needs no source: compare with what validation recorded")
    arguments.add_prompts(parser, "what to validate on")
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    bundle, placement = Bundle(args.bundle), Placement(args.device, args.threads)
    bundle.require_compiled()
    if args.self_check and _names_inputs(args):
        raise InputError("--self-check repeats the bundle's own calls: give no reference or prompt")
    if args.self_check:
        report = check_by_itself(bundle, placement)
    else:
        report = _validate(args, bundle, placement)
    if not report.passed:
        raise ValidationError(f"{args.bundle} failed validation", report)
    show(args, report.to_json(), str(report))
    suggest_running(bundle, placement)


def _validate(args: argparse.Namespace, bundle: Bundle, placement: Placement) -> Report:
    from sharktank_like.validation.bundles import validate_and_record
    from sharktank_like.validation.reference import MissingSourceError, find_reference
    from sharktank_like.validation.scenario import choose_prompt

    prompt = choose_prompt(bundle, arguments.prompt_of(args.prompt))
    try:
        reference = find_reference(bundle, arguments.with_config(args, args.dataset))
    except MissingSourceError as error:
        if _names_inputs(args) or SelfCheck.read(bundle) is None:
            raise
        notice(f"{error}. Without it, the bundle checks itself")
        return check_by_itself(bundle, placement)
    report, self_check = validate_and_record(bundle, reference, prompt, placement)
    if report.passed or args.dataset is None:  # another reference's failure may be its own
        try:
            self_check.save(bundle)
            write_readme(bundle)
        except OSError as error:
            notice(f"the result is not kept in the bundle: {error}")
    return report


def _names_inputs(args: argparse.Namespace) -> bool:
    return any(value is not None for value in (args.dataset, args.config, args.prompt))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
