"""Export a model as a bundle: MLIR with a paged KV cache, and its parameters."""

import argparse
import shutil
from pathlib import Path

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.folder import CONFIG, is_reserved
from sharktank_like.bundle.publishing import refuse_bundle_file
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.support import records
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.outputs import refuse_overwriting, replacing
from sharktank_like.support.reporting import notice
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show, suggest
from sharktank_like.tools._quantization import add_quantization


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("source", metavar="SOURCE", nargs="?", help=arguments.SOURCE_HELP)
    source.add_argument("--irpa-file", metavar="FILE", help="SOURCE, as sharktank names it")
    source.add_argument("--gguf-file", metavar="FILE", help="SOURCE, as sharktank names it")
    arguments.add_config(parser)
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


def run(args: argparse.Namespace) -> None:
    from sharktank_like.building.bundles import export
    from sharktank_like.export.memory_plan import plan_memory

    source = args.source or args.irpa_file or args.gguf_file
    if not args.output and not args.output_mlir:
        raise InputError("say where the bundle goes, with -o DIR")
    output = args.output or args.output_mlir.with_suffix(".bundle")
    if args.output_mlir and (args.pipeline_parallelism_size or 1) > 1:
        raise InputError("a pipeline has one MLIR file per stage, so use -o and not --output-mlir")
    _refuse_harmful_copies(args, source, as_path(output, "the output").resolve())
    quantization = QuantizeOptions(**arguments.given(args, QuantizeOptions))
    source = arguments.with_config(args, source, output)
    options = ExportOptions(**arguments.given(args, ExportOptions))
    bundle = export(source, output, quantization, options, shapes_only=args.shapes_only)
    stage = bundle.manifest.stages[0]
    for name, path in ((stage.mlir, args.output_mlir), (CONFIG, args.output_config)):
        if path is not None and path.resolve() != (bundle.folder / name).resolve():
            with replacing(path) as temporary:
                shutil.copyfile(bundle.folder / name, temporary)
    if args.output_mlir and not args.shapes_only:
        archives = ", ".join(str(bundle.folder / device.archive) for device in stage.devices)
        notice(f"this MLIR takes its parameters from {archives}, not from the source")
    entries, memory = bundle.manifest.entries, plan_memory(bundle.manifest)
    text = f"Exported {', '.join(entries)} for {bundle.manifest.target} to {output}"
    record = {"bundle": str(output), "entries": entries, "memory": records.to_json(memory)}
    show(args, record, f"{text}\n{memory}")
    suggest("compile", output)


def _refuse_harmful_copies(args: argparse.Namespace, source: str, output: Path) -> None:
    copies = {"model.mlir": args.output_mlir, CONFIG: args.output_config}
    if all(copies.values()) and args.output_mlir.resolve() == args.output_config.resolve():
        raise InputError("--output-mlir and --output-config name the same file")
    for name, path in copies.items():
        if path is None or (path := path.resolve()) == output / name:
            continue
        for given in filter(None, (source, args.config, args.calibration)):
            refuse_overwriting(given, path)
        if path.is_dir() or output.is_relative_to(path):
            raise InputError(f"{path} is a folder; name a file to write")
        if path.parent == output and is_reserved(path.name):
            raise InputError(f"the bundle needs the name {path}; choose another")
        refuse_bundle_file(path)


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
