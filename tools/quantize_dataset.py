"""Quantize a model, and save it as one .irpa dataset or as a compressed-tensors folder."""

import argparse
from contextlib import ExitStack

from sharktank_like.bundle.publishing import refuse_bundle_file
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.support.arguments import as_path
from sharktank_like.support.outputs import refuse_overwriting, replacing
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show, suggest
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=arguments.SOURCE_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)
    parser.add_argument(
        "-o", "--output", metavar="PATH", required=True, help="the .irpa file, or folder, to write"
    )
    parser.add_argument(
        "--format",
        choices=("irpa", "compressed-tensors"),
        default="irpa",
        help="a dataset (the default), or a Hugging Face folder that other tools read",
    )
    add_quantization(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.checkpoints.lora.bases import split_source
    from sharktank_like.checkpoints.sources import load
    from sharktank_like.checkpoints.writing import compressed_folder
    from sharktank_like.quantization.report import QuantizationReport
    from sharktank_like.quantization.schemes import apply_scheme, with_default_scheme

    options = QuantizeOptions(**arguments.given(args, QuantizeOptions))
    output = as_path(args.output, "the output")
    source, adapters = split_source(args.source, args.lora)
    for path in filter(None, (source, *adapters, options.calibration)):
        refuse_overwriting(path, output)
    refuse_bundle_file(output)
    dataset = load(arguments.with_config(args, source, args.output), lora=adapters)
    options, report = with_default_scheme(options, dataset), QuantizationReport()
    # Either way, an output that cannot be written is refused before a long calibration.
    if args.format == "irpa":
        with ExitStack() as job, replacing(output) as temporary:
            temporary.touch()
            apply_scheme(dataset, options, report, job).save(temporary)
        quantized = load(output.absolute())
    else:
        compressed_folder.check_destination(args.output)
        with ExitStack() as job:
            quantized = apply_scheme(dataset, options, report, job)
            compressed_folder.write_compressed_tensors(quantized, args.output)
    report.measure_weights(quantized.root_theta)
    record = {"dataset": args.output, "scheme": options.scheme, **report.to_json()}
    show(args, record, f"Wrote {args.output} with the scheme {options.scheme}: {report}")
    suggest("build", output, flags="-o bundle")


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
