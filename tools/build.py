"""Quantize, export, compile and validate a model, and print a sample completion."""

import argparse

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.runtime.devices import Placement
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show
from sharktank_like.tools._next_steps import suggest_running
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=arguments.SOURCE_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)
    parser.add_argument("-o", "--output", metavar="DIR", required=True, help="the bundle to write")
    arguments.add_prompts(parser, "what to validate on and complete")
    add_quantization(parser)
    quality = parser.add_argument_group("quality")
    arguments.add_max_kl(quality, "the source")
    quality.add_argument(
        "--quality-text",
        metavar="FILE",
        help="what to measure it on (default: a short text of ours)",
    )
    arguments.add_export(parser)
    arguments.add_module(parser)
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.building.bundles import build
    from sharktank_like.building.samples import sample_completion

    prompt = arguments.prompt_of(args.prompt)
    options = arguments.given(args, QuantizeOptions, ModuleOptions, ExportOptions, Placement)
    source = arguments.with_config(args, args.source, args.output)
    report = build(
        source,
        args.output,
        lora=args.lora,
        prompt=prompt,
        compiler_flags=args.compiler_flags,
        max_kl=args.max_kl,
        quality_text=args.quality_text,
        **options,
    )
    placement = Placement(args.device, args.threads)
    bundle = Bundle(args.output)
    sample = (
        None if bundle.manifest.interface else sample_completion(args.output, prompt, placement)
    )
    lines = [
        str(report),
        "",
        *([str(sample), ""] if sample else []),
        f"The bundle is in {args.output}",
    ]
    record = {**report.to_json(), "bundle": args.output, "sample": sample and vars(sample)}
    show(args, record, "\n".join(lines))
    suggest_running(bundle, placement)


main = Command(__doc__, add_arguments, run, takes_compiler_flags=True)

if __name__ == "__main__":
    raise SystemExit(main())
