"""Measure perplexity on a text, and the distance from a baseline model."""

import argparse

from sharktank_like.building.measuring import perplexity
from sharktank_like.bundle.folder import is_bundle
from sharktank_like.runtime.perplexity import DEFAULT_WINDOW
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR-or-SOURCE", help=arguments.MODEL_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser, "the model, not the baseline")
    parser.add_argument(
        "--text", type=arguments.path, metavar="FILE", required=True, help="the text to score"
    )
    parser.add_argument(
        "--baseline", metavar="SOURCE", help="adds KL divergence and top-1 agreement"
    )
    parser.add_argument(
        "--window",
        type=int,
        metavar="N",
        help=f"tokens scored together (default: {DEFAULT_WINDOW})",
    )
    parser.add_argument(
        "--windows", type=arguments.positive, metavar="N", help="score only the first N"
    )
    arguments.add_max_kl(parser, "the baseline")
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    model, baseline = args.model, args.baseline
    if is_bundle(model):
        baseline = arguments.with_config(args, baseline)
    else:
        model = arguments.with_config(args, model)
    result = perplexity(
        model,
        args.text,
        lora=args.lora,
        baseline=baseline,
        window=args.window,
        windows=args.windows,
        max_kl=args.max_kl,
        device=args.device,
        threads=args.threads,
    )
    show(args, result.to_json(), str(result))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
