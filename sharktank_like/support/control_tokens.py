"""Keeps a control token that was typed inside a message from acting as one."""

import json
import re
from collections.abc import Collection
from typing import Any

from sharktank_like.support.errors import InputError

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


class TypedTokens:
    """Brackets them before the template is rendered, to tell them from the template's own."""

    def __init__(self, control_tokens: Collection[str], all_text: str) -> None:
        taken = set(all_text)
        free = (chr(code) for code in _PRIVATE_USE if chr(code) not in taken)
        self._opening, self._closing = next(free, ""), next(free, "")
        if not self._closing:
            raise InputError("the messages use up every private-use character")
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._tokens = "|".join(map(re.escape, longest_first)) or "(?!)"

    def mark(self, value: Any) -> Any:
        if isinstance(value, str):
            return re.sub(self._tokens, rf"{self._opening}\g<0>{self._closing}", value)
        if isinstance(value, dict):
            return {self.mark(key): self.mark(item) for key, item in value.items()}
        return [self.mark(item) for item in value] if isinstance(value, list | tuple) else value

    def encode(self, rendered: str, backend: Any) -> list[int]:
        for bracket in (self._opening, self._closing):  # `tojson` may have escaped them
            rendered = rendered.replace(json.dumps(bracket).strip('"'), bracket)
        # A template that splits a message at a token leaves lone brackets.
        marked = f"{self._opening}({self._tokens}){self._closing}|[{self._opening}{self._closing}]"
        first, *rest = re.split(marked, rendered)
        ids = _encode(backend, first)
        spelled = {typed: _spell_out(backend, typed) for typed in set(rest[::2]) if typed}
        for typed, following in zip(rest[::2], rest[1::2], strict=True):
            ids += spelled.get(typed, [])
            ids += _encode_inside(backend, following)
        return ids


def _spell_out(backend: Any, token: str) -> list[int]:
    plain = type(backend)(backend.model)  # it has no added tokens
    plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    for pieces in ([token], list(token)):  # merges may put the token together again
        ids = [number for piece in pieces for number in _encode_inside(plain, piece)]
        if backend.token_to_id(token) not in ids:
            return ids
    raise InputError(f"a message holds {token!r}, which this model reads only as a control token")


def _encode_inside(backend: Any, text: str) -> list[int]:
    """After a line break, SentencePiece adds no space as it does at the start of a text."""
    line_break, ids = _encode(backend, "\n"), _encode(backend, "\n" + text)
    is_apart = ids[: len(line_break)] == line_break
    return ids[len(line_break) :] if is_apart else _encode(backend, text)


def _encode(backend: Any, text: str) -> list[int]:
    return backend.encode(text, add_special_tokens=False).ids
