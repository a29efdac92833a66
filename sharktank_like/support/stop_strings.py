"""Cuts streamed text at the first of some strings."""

from collections.abc import Sequence

from sharktank_like.support.errors import InputError
from sharktank_like.support.limits import LONGEST_STOP_STRING, MOST_STOP_STRINGS, require_at_most


class StopStrings:
    """The result does not depend on how the text is cut into pieces: the first to end counts."""

    def __init__(self, strings: Sequence[str] = ()) -> None:
        require_at_most(len(strings), MOST_STOP_STRINGS, "the number of stop strings")
        for string in strings:
            require_at_most(len(string), LONGEST_STOP_STRING, "the length of a stop string")
            if not string:
                raise InputError("a stop string cannot be empty")
        self.strings, self.found, self._held = tuple(strings), False, ""
        self.cut = ""
        """The text from the stop string on."""

    def add(self, piece: str) -> str:
        """Returns the text that is sure to come before any stop string."""
        if self.found:
            self.cut += piece
            return ""
        text = self._held + piece
        spans = [(at + len(s), at) for s in self.strings if (at := text.find(s)) >= 0]
        if spans:
            start = min(spans)[1]
            self.found, self.cut, self._held = True, text[start:], ""
            return text[:start]
        openings = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self.strings)
        )
        start = next(openings, len(text))
        self._held = text[start:]
        return text[:start]

    def rest(self) -> str:
        """What is held back, for when no more text comes."""
        held, self._held = self._held, ""
        return held
