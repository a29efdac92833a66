"""Compile a bundle's MLIR with iree-compile."""

import argparse

from sharktank_like.export.bundle import VMFB, Bundle
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.tools._command import Command, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="DIR", help="a bundle from export")


def run(args: argparse.Namespace) -> None:
    bundle = Bundle(args.bundle)
    compile_bundle(bundle, args.compiler_flags)
    show(args, {"module": str(bundle.folder / VMFB)}, f"Compiled {bundle.folder / VMFB}")


main = Command(__doc__, add_arguments, run, takes_compiler_flags=True)

if __name__ == "__main__":
    raise SystemExit(main())
