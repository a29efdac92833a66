"""Talk to a model in the terminal."""

import argparse
import importlib
import sys
from contextlib import suppress
from typing import Any

from sharktank_like.runtime.llm import LLM, require_tokenizer
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.settings import GenerateOptions
from sharktank_like.support import launcher
from sharktank_like.support.arguments import take_options
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import logger
from sharktank_like.tools import _arguments as arguments
from sharktank_like.tools._command import Command, show

_CLEAR, _EXIT = "/clear", "/exit"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR-or-SOURCE", help=arguments.MODEL_HELP)
    arguments.add_config(parser)
    arguments.add_lora(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    arguments.add_generation(parser, "until the reply ends")
    arguments.add_speculation(parser)
    arguments.add_placement(parser)
    parser.set_defaults(chat=None)


def run(args: argparse.Namespace) -> None:
    if launcher.process_count() > 1:
        raise InputError("chat reads one terminal, so run it without torchrun")
    options = arguments.given(args, GenerateOptions, Sampling)
    if not args.model_defaults:
        take_options(options, GenerateOptions, Sampling)  # before the first question is typed
    model = arguments.with_config(args, args.model)
    llm = LLM(
        model, lora=args.lora, device=args.device, threads=args.threads, speculate=args.speculate
    )
    require_tokenizer(llm.tokenizer).template_for(None)
    if sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # `input` then edits lines
        logger.info("%s starts over, and %s or Ctrl-D leaves. Ctrl-C stops a reply.", _CLEAR, _EXIT)
    start = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages = list(start)
    while (line := _read_line()) != _EXIT:
        if line == _CLEAR:
            messages = list(start)
        elif line:
            messages = _exchange(llm, messages, line, options, quiet=args.json)
    if args.json:
        show(args, {"messages": messages}, "")


def _read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return _EXIT
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not text: {error}") from None


def _exchange(
    llm: LLM, messages: list[dict[str, str]], line: str, options: dict[str, Any], *, quiet: bool
) -> list[dict[str, str]]:
    asked, pieces = [*messages, {"role": "user", "content": line}], []
    try:
        for piece in llm.stream_chat(asked, **options):
            pieces.append(piece)
            print("" if quiet else piece, end="", flush=True)
    except (KeyboardInterrupt, InputError) as error:
        if not sys.stdin.isatty():
            raise
        if isinstance(error, InputError):
            logger.error("error: %s. That message is dropped; %s starts over", error, _CLEAR)
            return messages
    print(end="" if quiet else "\n", flush=True)
    return [*asked, {"role": "assistant", "content": "".join(pieces)}]


main = Command(__doc__, add_arguments, run)

if __name__ == "__main__":
    raise SystemExit(main())
