"""Compile a bundle's MLIR with iree-compile."""

import argparse

from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.tools._command import Command, show, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a bundle from export")


def run(args: argparse.Namespace) -> None:
    bundle = Bundle(args.bundle)
    compile_bundle(bundle, args.compiler_flags)
    write_readme(bundle)
    modules = [str(bundle.folder / stage.vmfb) for stage in bundle.manifest.stages]
    show(args, {"modules": modules}, f"Compiled {', '.join(modules)}")
    if bundle.manifest.origin.has_weights:
        suggest("validate", bundle.folder)
    else:
        suggest("inspect", bundle.folder)


main = Command(__doc__, add_arguments, run, takes_compiler_flags=True)

if __name__ == "__main__":
    raise SystemExit(main())
