"""What a single token stands for, which may be only part of a character."""

from sharktank_like.support.detokenizer import BYTE_TOKEN
from sharktank_like.support.tokenizer import Tokenizer

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(0x100 + n): b for n, b in enumerate(_OTHERS)}
"""Byte-level BPE writes each byte as one visible character."""


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend, self._known = tokenizer.backend, dict[int, bytes]()
        added = self._backend.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}
        # A text's first token loses its leading space, so each is decoded after another.
        self._before = tokenizer.encode("a", special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._spell(token)
        return self._known[token]

    def name(self, token: int) -> str:
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def characters(self, token: int) -> int:
        """How many begin in it."""
        shown = b"" if token in self._special else self.bytes_of(token)
        return sum(byte & 0xC0 != 0x80 for byte in shown)

    def _spell(self, token: int) -> bytes:
        piece, decode = self._backend.id_to_token(token) or "", self._backend.decode
        if BYTE_TOKEN.fullmatch(piece):
            return bytes([int(piece[1:-1], 16)])
        text = decode([*self._before, token], False)[len(decode(self._before, False)) :]
        if "\ufffd" in text and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        return text.encode()
