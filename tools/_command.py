"""What every command does around its own work: parsing, logging and the exit status."""

import argparse
import io
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass

from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError, ValidationError
from sharktank_like.support.flags import as_argument
from sharktank_like.support.reporting import logger

VALIDATION_FAILED, BAD_INPUT = 1, 2


@dataclass(frozen=True)
class Command:
    """Call it as `main`. `run` imports what it needs, so that `--help` stays quick."""

    description: str | None
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]
    takes_compiler_flags: bool = False

    def __call__(self, argv: Sequence[str] | None = None, prog: str | None = None) -> int:
        args = self._parse(list(sys.argv[1:] if argv is None else argv), prog)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # for a path or a text that it cannot encode
                stream.reconfigure(errors="backslashreplace")
        handler, level = logging.StreamHandler(), logger.level
        handler.addFilter(_EachNoticeOnce())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            with _first_process_prints(), _cleaning_up_when_terminated():
                self.run(args)
            sys.stdout.flush()
        except ValidationError as error:
            show(args, error.report.to_json(), str(error.report))
            return _fail(str(error), VALIDATION_FAILED)
        except BrokenPipeError:
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, sys.stdout.fileno())  # for Python's last flush
            return 128 + signal.SIGPIPE
        except (InputError, OSError) as error:
            return _fail(f"error: {error}", BAD_INPUT)
        except MemoryError as error:
            return _fail(f"error: there is not enough memory for this ({error})", BAD_INPUT)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
        return 0

    def _parse(self, argv: list[str], prog: str | None) -> argparse.Namespace:
        parser = argparse.ArgumentParser(
            prog=prog, description=self.description, allow_abbrev=False
        )
        self.add_arguments(parser)
        add_switch(parser, "--json", "print the result as JSON")
        if not self.takes_compiler_flags:
            return parser.parse_args(argv)
        parser.epilog = "Flags after -- go to iree-compile, and win over ours."
        cut = argv.index("--") if "--" in argv else len(argv)
        return parser.parse_args(argv[:cut], argparse.Namespace(compiler_flags=argv[cut + 1 :]))


class _EachNoticeOnce(logging.Filter):
    """A command may read a config or open a model twice."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_repeated = record.levelno == logging.WARNING and record.getMessage() in self._shown
        self._shown.add(record.getMessage())
        return not is_repeated


def add_switch(parser: "argparse._ActionsContainer", flag: str, description: str) -> None:
    parser.add_argument(
        flag, action=argparse.BooleanOptionalAction, default=False, help=description
    )


def show(args: argparse.Namespace, record: object, text: str) -> None:
    print(json.dumps(record, indent=2) if args.json else text)


def suggest(command: str, *arguments: object, flags: str = "") -> None:
    """Names the usual next command, after the result."""
    sys.stdout.flush()
    words = ["sharktank-like", command, *map(as_argument, arguments), flags]
    logger.info("Next: %s", " ".join(words).rstrip())


def _first_process_prints() -> AbstractContextManager[object]:
    """Under `torchrun`, every process has the same result."""
    return redirect_stdout(io.StringIO()) if launcher.process_number() else nullcontext()


@contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """Under `torchrun`, a process may be waiting outside Python, and must just die."""
    if launcher.process_count() > 1 or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _fail(message: str, status: int) -> int:
    sys.stdout.flush()
    print(message, file=sys.stderr)
    return status
