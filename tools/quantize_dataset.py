"""Quantize a model, and save it as one .irpa dataset."""

import argparse

from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.support.files import refuse_overwriting
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=arguments.SOURCE_HELP)
    parser.add_argument(
        "-o", "--output", metavar="FILE.irpa", required=True, help="the dataset to write"
    )
    add_quantization(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.checkpoints.sources import load
    from sharktank_like.quantization.report import QuantizationReport
    from sharktank_like.quantization.schemes import apply_scheme, with_default_scheme

    refuse_overwriting(args.source, args.output)
    options = QuantizeOptions(**arguments.given(args, QuantizeOptions))
    dataset = load(args.source)
    options = with_default_scheme(options, dataset)
    report = QuantizationReport()
    apply_scheme(dataset, options, report).save(args.output)
    report.measure_weights(load(args.output).root_theta)
    record = {"dataset": args.output, "scheme": options.scheme, **report.to_json()}
    show(args, record, f"Wrote {args.output} with the scheme {options.scheme}: {report}")


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
