"""Keeps a continuation to a JSON schema or a tool call, through llguidance."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from sharktank_like.runtime.calls import Engine, Floats
from sharktank_like.runtime.llm import require_tokenizer
from sharktank_like.serving.errors import SchemaError
from sharktank_like.support.errors import InputError

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free whitespace, a model may write nothing else until its tokens run out."""


def json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})


class GrammarGuide:
    def __init__(self, matcher: llguidance.LLMatcher, *, suspends_stop: bool = False) -> None:
        self._matcher, self.suspends_stop = matcher, suspends_stop

    def copy(self, *, suspends_stop: bool = False) -> "GrammarGuide":
        return GrammarGuide(self._matcher.deep_copy(), suspends_stop=suspends_stop)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def restrict(self, logits: Floats) -> Floats:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.check()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little")
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.check()

    def can_begin_with(self, tokens: list[int]) -> bool:
        return self._matcher.validate_tokens(tokens) == len(tokens)

    def check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0][:300]
            raise SchemaError(f"this schema cannot be enforced: {cause}")


class Grammars:
    """For one model's vocabulary."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def compile(self, rules: Sequence[str]) -> GrammarGuide:
        """`rules` are in Lark's syntax."""
        grammar = llguidance.LLMatcher.grammar_from_lark("\n".join(rules))
        guide = GrammarGuide(llguidance.LLMatcher(self._vocabulary, grammar, log_level=0))
        guide.restrict(np.zeros(1, np.float32))  # some faults show only in the first mask
        return guide

    def can_enforce(self, schema: dict[str, Any]) -> bool:
        try:
            self.compile([f"start: {json_rule(schema)}"])
        except SchemaError:
            return False
        return True

    def literal(self, text: str) -> str:
        """llguidance matches a special token only by its number."""
        special = self._special_tokens
        parts = re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", text)
        return " ".join(f"<[{special[p]}]>" if p in special else json.dumps(p) for p in parts if p)

    def special_tokens_in(self, text: str) -> set[int]:
        return {number for token, number in self._special_tokens.items() if token in text}

    def tokenize(self, text: str) -> list[int]:
        return self._vocabulary.tokenize_str(text, parse_special=True)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        """The longest first."""
        added = require_tokenizer(self._engine.tokenizer).backend.get_added_tokens_decoder()
        found = {t.content: n for n, t in added.items() if self._vocabulary.is_special_token(n)}
        return dict(sorted(found.items(), key=lambda item: -len(item[0])))

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        engine, tokenizer = self._engine, require_tokenizer(self._engine.tokenizer)
        size = max(engine.limits.vocabulary_size, tokenizer.backend.get_vocab_size())
        try:
            return llguidance.LLTokenizer(
                tokenizer.definition, size, list(engine.end_tokens) or None
            )
        except ValueError as error:
            raise InputError(f"this model's tokenizer allows no JSON schemas: {error}") from None
