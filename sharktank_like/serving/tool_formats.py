"""How a model writes a tool call, as learned from its chat template."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sharktank_like.support.chat_template import TemplateFailure, render
from sharktank_like.support.tokenizer import Tokenizer

Json = dict[str, Any]

_MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
_NAME, _ARGUMENTS, _REPLY = "probe_function", '{"probe_key": 1}', "Probe reply"
_DESCRIPTION = "Probe description"
_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{...}}}}
</tool_call>"""


@dataclass(frozen=True)
class ToolFormat:
    """`opening name middle arguments (joint name middle arguments)* closing`"""

    opening: str
    middle: str
    joint: str | None
    """None if the template takes one call at a time."""
    closing: str
    is_native: bool = True

    @property
    def marker(self) -> str | None:
        """What begins a call anywhere in a reply. Without one, a call must be the whole reply."""
        found = _MARKER.match(self.opening)
        return found and found[0]

    def write(self, calls: list[tuple[str, str]]) -> str:
        inside = (self.joint or "").join(
            name + self.middle + arguments for name, arguments in calls
        )
        return self.opening + inside + self.closing

    def parse(self, text: str) -> list[tuple[str, str]]:
        """Names and arguments. Of a text that was cut short, the last arguments may be too."""
        calls, before = [], self.opening
        while text.startswith(before) and self.middle in text[len(before) :]:
            name, _, text = text[len(before) :].partition(self.middle)
            try:
                end = json.JSONDecoder().raw_decode(text)[1]
            except (ValueError, RecursionError):
                end = len(text)
            calls.append((name, text[:end]))
            if self.joint is None:
                break
            text, before = text[end:], self.joint
        return calls or ([] if self.marker else _spelled_otherwise(text))


OURS = ToolFormat(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
    is_native=False,
)
"""For a template that shows none of that shape. Many models know this one."""
OUR_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def learn_format(tokenizer: Tokenizer) -> ToolFormat:
    plain, one, two = (_render_probe(tokenizer, count) for count in range(3))
    head, found, tail = plain.partition(_REPLY)
    if not found or _DESCRIPTION not in head or not one.startswith(head):
        return OURS
    name, arguments = re.escape(_NAME), re.escape(_ARGUMENTS)
    single = re.fullmatch(f"(.*?){name}(.+?){arguments}(.*)", one[len(head) :], re.DOTALL)
    if single is None or not single[3].endswith(tail):
        return OURS
    joint = re.search(f"{arguments}(.+?){name}", two, re.DOTALL)
    closing = single[3].removesuffix(tail).rstrip()
    learned = ToolFormat(single[1].lstrip(), single[2], joint and joint[1], closing)
    return learned if learned.marker or learned.opening.startswith(("{", "[")) else OURS


def in_plain_messages(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Puts the tools, their calls and their results into text, in our own format."""
    plain: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        role, text = message["role"], message["content"]
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            text += OURS.write([(f["name"], _dump(f["arguments"])) for f in functions])
        if role == "tool":
            role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
        if (
            role == "user" and before.get("role") == "tool"
        ):  # some templates want turns to alternate
            plain[-1]["content"] += "\n" + text
        else:
            plain.append({"role": role, "content": text})
    if tools:  # not every template takes a system message, so they join the first of any kind
        listed = _INSTRUCTIONS.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
        plain[0]["content"] = f"{listed}\n\n{plain[0]['content']}"
    return plain


def _spelled_otherwise(text: str) -> list[tuple[str, str]]:
    """A call that is only a JSON object varies in its spaces and its keys."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "parameters": dict(given)}:
                return [(name, _dump(given))]
            case {"name": str(name), "arguments": dict(given)}:
                return [(name, _dump(given))]
    return []


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _render_probe(tokenizer: Tokenizer, call_count: int) -> str:
    """A chat that ends with so many calls, or else in text. Empty if the template refuses it."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "integer", "description": ""}}}
    function = {"name": _NAME, "description": _DESCRIPTION, "parameters": schema}
    tools, called = [{"type": "function", "function": function}], json.loads(_ARGUMENTS)
    call = {"id": "call00001", "type": "function", "function": {"name": _NAME, "arguments": called}}
    reply = (
        {"content": "", "tool_calls": [call] * call_count} if call_count else {"content": _REPLY}
    )
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", **reply}]
    variables = {"messages": messages, "tools": tools, "add_generation_prompt": False}
    try:
        return render(tokenizer.template_for(tools), tokenizer.special_tokens | variables)
    except TemplateFailure:
        return ""
