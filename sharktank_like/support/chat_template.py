"""Renders a checkpoint's chat template, which is untrusted.

Jinja's sandbox keeps it from Python's objects, but not from looping or allocating without end. So
it runs in a process of its own, which is this file as a script, with limits on time and memory.
"""

import json
import resource
import subprocess
import sys
from datetime import datetime
from typing import Any, NoReturn

_MOST_CPU_SECONDS, _MOST_BYTES = 3, 2**29


class TemplateFailure(Exception):
    pass


def render(template: str, variables: dict[str, Any]) -> str:
    request = json.dumps({"template": template, "variables": variables}).encode()
    run = subprocess.run([sys.executable, "-P", __file__], input=request, capture_output=True)
    if run.returncode < 0:
        raise TemplateFailure(f"it took more than {_MOST_CPU_SECONDS} seconds")
    if run.returncode != 0:
        raise TemplateFailure(run.stderr.decode(errors="replace").strip()[-500:])
    return json.loads(run.stdout)


def _render_here(template: str, variables: dict[str, Any]) -> str:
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
    return environment.from_string(template).render(
        variables, raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )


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


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_MOST_CPU_SECONDS, _MOST_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    try:
        print(json.dumps(_render_here(**json.load(sys.stdin))))
    except MemoryError:
        sys.exit(f"it needed more than {_MOST_BYTES >> 20} MiB")
    except Exception as error:
        sys.exit(str(error) or type(error).__name__)


if __name__ == "__main__":
    _serve()
