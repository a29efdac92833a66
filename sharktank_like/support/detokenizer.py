"""Turns generated tokens into text as they come."""

import re
from collections.abc import Collection, Sequence
from typing import Any

BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_REPLACEMENT = "\ufffd"


class Detokenizer:
    """The pieces add up to the tokenizer's decoding of all the tokens, without special ones.

    Text is held back while a later token could change it: a character may span tokens, and one
    stray byte turns a whole run of byte-fallback tokens into replacement characters.
    """

    def __init__(self, backend: Any, prompt: Sequence[int], shown: Collection[int] = ()) -> None:
        """`shown` are the special tokens to keep."""
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special} - set(shown)
        words = (t for t in reversed(prompt) if self._is_shown(t) and not self._is_byte(t))
        # A text's first token loses its leading space, so each is decoded after the one before.
        self._context = [] if (last := next(words, None)) is None else [last]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        if not self._is_shown(token):
            return ""
        self._held.append(token)
        if self._is_byte(token) or (text := self.rest()).endswith(_REPLACEMENT):
            return ""
        self._context, self._held = [token], []
        return text

    def rest(self) -> str:
        """What is held back, for when no more tokens come."""
        known = self._backend.decode(self._context, skip_special_tokens=False)
        whole = self._backend.decode(self._context + self._held, skip_special_tokens=False)
        return whole[len(known) :]

    def _is_shown(self, token: int) -> bool:
        """A model's vocabulary may be padded beyond its tokenizer's."""
        return token not in self._special and self._backend.id_to_token(token) is not None

    def _is_byte(self, token: int) -> bool:
        return BYTE_TOKEN.fullmatch(self._backend.id_to_token(token)) is not None


class ChannelDetokenizer(Detokenizer):
    """For a reply in gpt-oss's format, without the headers of its messages and its analysis."""

    CHANNEL, MESSAGE, START = "<|channel|>", "<|message|>", "<|start|>"

    def __init__(self, backend: Any, shown: Collection[int]) -> None:
        super().__init__(backend, [], shown)
        self._header: list[int] | None = None
        self._is_analysis = False

    def add(self, token: int) -> str:
        name = self._backend.id_to_token(token)
        if name in (self.CHANNEL, self.START):
            self._header = []
        elif self._header is None:
            return "" if self._is_analysis else super().add(token)
        elif name == self.MESSAGE:
            self._is_analysis = self._backend.decode(self._header).startswith("analysis")
            self._header = None
        else:
            self._header.append(token)
        return ""
