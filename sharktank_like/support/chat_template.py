"""Renders a checkpoint's chat template, which is untrusted.

Jinja's sandbox keeps it from Python's objects, but not from looping or allocating without end. So
it runs in a process of its own, which is this file as a script, with limits on time and memory.
That process stays for the next chat, and ends with ours.
"""

import atexit
import functools
import json
import os
import resource
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

_MOST_CPU_SECONDS, _MOST_BYTES, _MOST_CHARACTERS = 3, 2**29, 2**24

_idle: dict[int, list["subprocess.Popen[bytes]"]] = defaultdict(list)
"""By the process that started them, as a forked child must not use its parent's."""


class TemplateFailure(Exception):
    pass


def render(template: str, variables: dict[str, Any]) -> str:
    request = json.dumps({"template": template, "variables": variables}).encode() + b"\n"
    renderer = _take_renderer()
    assert renderer.stdin and renderer.stdout
    try:
        with suppress(BrokenPipeError):
            renderer.stdin.write(request)
            renderer.stdin.flush()
        if not (line := renderer.stdout.readline()):
            if renderer.wait() == -signal.SIGPROF:
                raise TemplateFailure(f"it took more than {_MOST_CPU_SECONDS} seconds")
            raise TemplateFailure(f"its process ended with status {renderer.returncode}")
    except BaseException:  # after Ctrl-C, the next chat would get this one's text
        _end(renderer)
        raise
    _idle[os.getpid()].append(renderer)
    answer = json.loads(line)
    if "failure" in answer:
        raise TemplateFailure(answer["failure"][-500:])
    return answer["text"]


def _take_renderer() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (renderer := _idle[os.getpid()].pop()).poll() is not None:
            _end(renderer)
        return renderer
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # out of the reach of Ctrl-C
    )


def _end(renderer: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), renderer:
        renderer.kill()


@atexit.register
def _end_all() -> None:
    for renderer in _idle.pop(os.getpid(), []):
        _end(renderer)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """Marks the assistant's text for training, and changes nothing here."""

        tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

        def parse(self, source: parser.Parser) -> nodes.Node:
            line = next(source.stream).lineno
            body = source.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    def refuse(message: str) -> NoReturn:
        raise TemplateFailure(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
    return environment.from_string(template, globals=helpers)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """With the arguments that templates are written for. Jinja's own would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _answer(template: str, variables: dict[str, Any]) -> dict[str, str]:
    try:
        text = _compile(template).render(variables)
    except MemoryError:
        return {"failure": f"it needed more than {_MOST_BYTES >> 20} MiB"}
    except Exception as error:
        return {"failure": str(error) or type(error).__name__}
    if len(text) > _MOST_CHARACTERS:
        return {"failure": f"it made more than {_MOST_CHARACTERS:,} characters"}
    return {"text": text}


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)  # its signal ends this process
        print(json.dumps(_answer(**json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
