"""Show a model's tensors and quantizers, or a bundle's entries and kernels."""

import argparse

from sharktank_like.building.inspecting import inspect
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR-or-SOURCE", help=arguments.MODEL_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)


def run(args: argparse.Namespace) -> None:
    inspection = inspect(arguments.with_config(args, args.model), lora=args.lora)
    show(args, inspection.to_json(), str(inspection))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
