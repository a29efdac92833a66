"""Export a model as a bundle: MLIR with a paged KV cache, and its parameters."""

import argparse

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.support.errors import InputError
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show, suggest
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("source", metavar="SOURCE", nargs="?", help=arguments.SOURCE_HELP)
    source.add_argument("--irpa-file", metavar="FILE", help="SOURCE, as sharktank names it")
    source.add_argument("--gguf-file", metavar="FILE", help="SOURCE, as sharktank names it")
    arguments.add_config(parser)
    arguments.add_lora(parser)
    parser.add_argument("-o", "--output", metavar="DIR", help="the bundle to write")
    parser.add_argument(
        "--output-mlir", type=arguments.path, metavar="FILE", help="also put the MLIR here"
    )
    parser.add_argument(
        "--output-config", type=arguments.path, metavar="FILE", help="also put config.json here"
    )
    add_switch(parser, "--shapes-only", "read only config.json, and write no parameters")
    add_quantization(parser, default_scheme="none")
    arguments.add_export(parser)
    arguments.add_module(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.building.exporting import export_bundle

    source = args.source or args.irpa_file or args.gguf_file
    if not args.output and not args.output_mlir:
        raise InputError("say where the bundle goes, with -o DIR")
    output = args.output or args.output_mlir.with_suffix(".bundle")
    exported = export_bundle(
        arguments.with_config(args, source, output, args.output_mlir, args.output_config),
        output,
        lora=args.lora,
        shapes_only=args.shapes_only,
        output_mlir=args.output_mlir,
        output_config=args.output_config,
        **arguments.given(args, QuantizeOptions, ModuleOptions, ExportOptions),
    )
    show(args, exported.to_json(), str(exported))
    suggest("compile", output)


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
