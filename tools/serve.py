"""Serve a model with the OpenAI API."""

import argparse
import os
import sys
from dataclasses import replace
from typing import Any

from sharktank_like.serving.options import KEY_VARIABLE, ServeOptions
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, add_switch, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, kind: Any, metavar: str, description: str) -> None:
        default = getattr(ServeOptions, flag[2:].replace("-", "_"))
        description += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=kind, metavar=metavar, help=description)

    parser.add_argument("model", metavar="DIR-or-SOURCE", help=arguments.MODEL_HELP)
    add("--host", str, "HOST", "the address to listen on")
    add("--port", int, "N", "0 takes a free one")
    add("--api-key", str, "KEY", f"what clients must send; also read from {KEY_VARIABLE}")
    add("--model-name", str, "NAME", "what clients call the model (default: its own name)")
    add_switch(parser, "--model-defaults", "sample as its publisher says, unless a request differs")
    add("--pages", arguments.positive, "N", "of the cache (default: --device-block-count)")
    add(
        "--max-running", arguments.positive, "N", "sequences at once (default: a batch, at least 8)"
    )
    add("--max-queue", arguments.positive, "N", "sequences that run or wait")
    add("--max-body-bytes", arguments.positive, "N", "the largest request")
    arguments.add_speculation(parser)
    arguments.add_placement(parser)


def run(args: argparse.Namespace) -> None:
    from sharktank_like.runtime.devices import Placement
    from sharktank_like.serving.server import serve

    options = ServeOptions(**arguments.given(args, ServeOptions))
    if options.api_key is None:
        options = replace(options, api_key=os.environ.get(KEY_VARIABLE))

    def announce(name: str, url: str) -> None:
        show(args, {"model": name, "url": url}, f"Serving {name} at {url}")
        sys.stdout.flush()

    serve(args.model, options, Placement(args.device, args.threads), announce)


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
