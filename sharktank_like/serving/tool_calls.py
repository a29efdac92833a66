"""Finds where a reply turns into tool calls, and keeps those to their schemas."""

import json
from collections.abc import Sequence

from sharktank_like.runtime.calls import Floats
from sharktank_like.serving.bodies import Function, Schema
from sharktank_like.serving.grammars import GrammarGuide, Grammars, json_rule
from sharktank_like.serving.tool_formats import ToolFormat
from sharktank_like.support.detokenizer import Detokenizer
from sharktank_like.support.stop_strings import StopStrings

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Splitter:
    """Lets a reply's text pass up to its first call, and keeps the rest."""

    def __init__(self, form: ToolFormat, *, only_at_start: bool = False) -> None:
        self._only_at_start = only_at_start or form.marker is None
        self._search = StopStrings([form.marker or form.opening])
        self._gave_up = False

    @property
    def calls(self) -> str:
        return self._search.cut

    def add(self, piece: str) -> str:
        if self._gave_up:
            return piece
        text = self._search.add(piece)
        if self._only_at_start and text.strip():
            self._gave_up, text, self._search.cut = True, text + self.rest() + self.calls, ""
        return text

    def rest(self) -> str:
        return self._search.rest()


def call_rules(
    grammars: Grammars, form: ToolFormat, functions: Sequence[Function], *, several: bool
) -> list[str]:
    """They define `calls`."""
    more = f"({grammars.literal(form.joint)} call)*" if several and form.joint else ""
    rules = [
        f"calls: {grammars.literal(form.opening)} call {more} {grammars.literal(form.closing)}",
        "call: " + " | ".join(f"call_{number}" for number in range(len(functions))),
    ]
    for number, function in enumerate(functions):
        name, schema = json.dumps(function.name), _arguments_of(function)
        rules.append(f"call_{number}: {name} {grammars.literal(form.middle)} arguments_{number}")
        rules.append(f"arguments_{number}: {json_rule(schema)}")
    return rules


def _arguments_of(function: Function) -> Schema:
    """A model is not to make up arguments, unless the schema says that it may."""
    schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
    return {"additionalProperties": False} | schema if "properties" in schema else schema


class OptionalCalls:
    """Leaves the text free, until the model begins a call."""

    def __init__(
        self, calls: GrammarGuide, grammars: Grammars, splitter: Splitter, texts: Detokenizer
    ) -> None:
        self._calls, self._grammars, self._splitter, self._texts = calls, grammars, splitter, texts
        self._has_begun = False

    @property
    def is_complete(self) -> bool:
        return self._has_begun and self._calls.is_complete

    def restrict(self, logits: Floats) -> Floats:
        return self._calls.restrict(logits) if self._has_begun else logits

    def accept(self, token: int) -> None:
        if self._has_begun:
            self._calls.accept(token)
            return
        was_text = not self._splitter.calls
        self._splitter.add(self._texts.add(token))
        if was_text and self._splitter.calls:  # the token may reach past the marker, with anything
            tokens = self._grammars.tokenize(self._splitter.calls)
            self._has_begun = self._calls.can_begin_with(tokens)
            for own in tokens if self._has_begun else ():
                self._calls.accept(own)
