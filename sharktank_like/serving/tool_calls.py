"""Finds where a reply turns into tool calls, and keeps those to their schemas."""

import json
from collections.abc import Mapping

from sharktank_like.runtime.calls import Floats
from sharktank_like.serving.bodies import Function, Schema
from sharktank_like.serving.grammars import GrammarGuide, Grammars, json_rule
from sharktank_like.serving.tool_formats import ToolFormat
from sharktank_like.support.detokenizer import Detokenizer
from sharktank_like.support.stop_strings import StopStrings

_ANY_OBJECT: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"properties": {}}


class Splitter:
    """Lets a reply's text pass up to its first call, and keeps the rest."""

    def __init__(self, form: ToolFormat, before: str = "", *, only_at_start: bool = False) -> None:
        """`before` is the end of the prompt, which may have opened the model's reasoning."""
        self.form, self._only_at_start = form, only_at_start or form.marker is None
        self._search = StopStrings([form.marker or form.opening[0]])
        self._passed, self._gave_up = before, False

    @property
    def calls(self) -> str:
        return self._search.cut

    def add(self, piece: str) -> str:
        is_thinking = self._passed.rfind("<think>") > self._passed.rfind("</think>")
        text = self.rest() + piece if self._gave_up or is_thinking else self._search.add(piece)
        self._passed += text
        if self._only_at_start and text.strip():
            self._gave_up, text, self._search.cut = True, text + self.rest() + self.calls, ""
        return text

    def rest(self) -> str:
        return self._search.rest()


def call_rules(
    grammars: Grammars, form: ToolFormat, schemas: Mapping[str, Schema], *, several: bool
) -> list[str]:
    """They define `calls`."""
    more = f"({grammars.literal(form.joint)} call)*" if several and form.joint else ""
    rules = [
        f"calls: {grammars.literal(form.opening)} call {more} {grammars.literal(form.closing)}",
        "call: " + " | ".join(f"call_{number}" for number in range(len(schemas))),
    ]
    middle = grammars.literal(form.middle)
    for number, (name, schema) in enumerate(schemas.items()):
        rules.append(f"call_{number}: {json.dumps(name)} {middle} arguments_{number}")
        rules.append(f"arguments_{number}: {json_rule(schema)}")
    return rules


def schema_of(function: Function, grammars: Grammars, *, is_forced: bool) -> Schema:
    """A grammar fixes the arguments' order, so a model that calls freely is not held to one."""
    schema = _ANY_OBJECT | (function.parameters or _NO_ARGUMENTS)
    if "properties" in schema:  # a model is not to make up arguments
        schema = {"additionalProperties": False} | schema
    is_enforced = function.strict or (is_forced and grammars.can_enforce(schema))
    return schema if is_enforced else _ANY_OBJECT


class OptionalCalls:
    """Leaves the text free, until the model begins a call."""

    def __init__(
        self, calls: GrammarGuide, grammars: Grammars, splitter: Splitter, texts: Detokenizer
    ) -> None:
        self._calls, self._grammars, self._splitter, self._texts = calls, grammars, splitter, texts
        self._is_decided = self._has_begun = False

    @property
    def is_complete(self) -> bool:
        return self._has_begun and self._calls.is_complete

    @property
    def suspends_stop(self) -> bool:
        return self._has_begun

    def restrict(self, logits: Floats) -> Floats:
        return self._calls.restrict(logits) if self._has_begun else logits

    def accept(self, token: int) -> None:
        if self._has_begun:
            self._calls.accept(token)
            return
        self._splitter.add(self._texts.add(token))
        text, form = self._splitter.calls, self._splitter.form
        # Without a marker, only a function's name tells a call from other JSON.
        if text and not self._is_decided and (form.marker or form.middle in text):
            self._is_decided, tokens = True, self._grammars.tokenize(text)
            self._has_begun = self._calls.can_begin_with(tokens)
            for own in tokens if self._has_begun else ():
                self._calls.accept(own)
