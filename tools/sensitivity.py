"""Rank a model's layers by what quantizing each costs in KL divergence."""

import argparse
from contextlib import nullcontext

from sharktank_like.bundle.publishing import refuse_bundle_file
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.support.outputs import refuse_overwriting, replacing
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=arguments.SOURCE_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)
    parser.add_argument(
        "--plot",
        type=arguments.path,
        metavar="FILE",
        help="draw block against layer, as .png, .svg or .pdf",
    )
    add_quantization(parser, "fp8", per_layer=True)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.quantization.heatmap import draw_heatmap, picture_format
    from sharktank_like.quantization.sensitivity import sensitivity

    # A picture that cannot be written is refused before the long part.
    kind = args.plot and picture_format(args.plot)
    if args.plot:
        refuse_bundle_file(args.plot)
        for given in filter(None, (args.source, args.calibration)):
            refuse_overwriting(given, args.plot)
    with replacing(args.plot) if args.plot else nullcontext() as temporary:
        if temporary:
            temporary.touch()
        source, flags = (
            arguments.with_config(args, args.source),
            arguments.given(args, QuantizeOptions),
        )
        result = sensitivity(source, lora=args.lora, **flags)
        if temporary:
            draw_heatmap(result, temporary, kind)
    show(args, result.to_json(), str(result))


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
