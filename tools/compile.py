"""Compile a bundle's MLIR with iree-compile."""

import argparse

from sharktank_like.building.compiling import compile_bundle
from sharktank_like.bundle.folder import Bundle
from sharktank_like.tools._command import Command, show, suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a bundle from export")


def run(args: argparse.Namespace) -> None:
    modules = list(map(str, compile_bundle(args.bundle, compiler_flags=args.compiler_flags)))
    show(args, {"modules": modules}, f"Compiled {', '.join(modules)}")
    bundle = Bundle(args.bundle)
    if bundle.manifest.origin.has_weights:
        suggest("validate", bundle.folder)
    else:
        suggest("inspect", bundle.folder)


main = Command(__doc__, add_arguments, run, takes_compiler_flags=True)

if __name__ == "__main__":
    raise SystemExit(main())
