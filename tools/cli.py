"""`sharktank-like COMMAND`."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib import metadata

COMMANDS = {
    "build": "build",
    "quantize": "quantize_dataset",
    "sensitivity": "sensitivity",
    "export": "export_paged_llm",
    "compile": "compile",
    "validate": "validate",
    "generate": "generate",
    "chat": "chat",
    "serve": "serve",
    "perplexity": "perplexity",
    "inspect": "inspect_dataset",
    "benchmark": "benchmark",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    tools = {c: importlib.import_module(f"sharktank_like.tools.{m}") for c, m in COMMANDS.items()}
    parser = argparse.ArgumentParser(
        prog="sharktank-like",
        description="Turns an LLM checkpoint into a quantized, validated IREE module.",
    )
    parser.add_argument("--version", action="version", version=metadata.version("sharktank-like"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for command, tool in tools.items():
        commands.add_parser(command, help=tool.__doc__, add_help=False)
    command = parser.parse_args(argv[:1]).command
    return tools[command].main(argv[1:], f"sharktank-like {command}")
