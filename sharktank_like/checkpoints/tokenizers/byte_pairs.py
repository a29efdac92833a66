"""Byte-level BPE, from `vocab.json` with `merges.txt`, or from a tiktoken file."""

import base64
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from sharktank_like.support.files import read_json, read_text


@dataclass(frozen=True)
class Rule:
    splits: list[str]
    """Patterns that cut text into words, one after the other. No token reaches across a cut."""
    composes_accents: bool = False
    whole_words_first: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT2, QWEN = Rule([GPT2_WORDS]), Rule([_QWEN_WORDS], composes_accents=True)
LLAMA3 = Rule([_QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")], whole_words_first=True)
QWEN35 = Rule(  # marks belong to their letters
    [_QWEN_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")],
    composes_accents=True,
)
NEOX = Rule([GPT2_WORDS], composes_accents=True)


def cased_words(within: str = "") -> str:
    """A pattern for a word that ends where a capital follows a small letter."""
    upper, lower = (
        rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    return rf"[^\r\n\p{{L}}\p{{N}}]?(?:{upper}*{lower}+|{upper}+{lower}*)"


_KIMI_WORDS = (
    r"\p{Han}+|" + cased_words(r"&&[^\p{Han}]") + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI = Rule([_KIMI_WORDS])

# In a vocabulary, a visible byte is the character of that number, and the others follow from 256.
_HIDDEN_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_STAND_INS = {byte: 256 + place for place, byte in enumerate(_HIDDEN_BYTES)}


def read_merges(vocabulary: Path, merges: Path, rule: Rule, added: Mapping[int, str]) -> Any:
    ids = read_json(vocabulary) | {text: number for number, text in added.items()}
    lines = read_text(merges).split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return byte_level(ids, pairs, rule)


def holds_ranks(path: Path) -> bool:
    """Llama 3's tiktoken file has the name of a SentencePiece model."""
    with path.open("rb") as file:
        return re.match(rb"[\w+/=]+ 0\s", file.read(64)) is not None


def read_ranks(path: Path, rule: Rule) -> Any:
    """Each line has a token's bytes in base 64, and its rank, which is also its id."""
    ids = {
        base64.b64decode(text, validate=True).decode("latin-1").translate(_STAND_INS): int(rank)
        for text, rank in (line.split() for line in read_text(path).splitlines() if line)
    }
    merges = merges_of(sorted(ids, key=ids.__getitem__))
    return byte_level(ids, merges, replace(rule, whole_words_first=True))


def merges_of(tokens: Iterable[str]) -> list[tuple[str, str]]:
    """For a tokenizer that joins whichever neighbours make the earliest of `tokens`."""
    known = dict.fromkeys(tokens)
    return [
        (token[:cut], token[cut:])
        for token in known
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def byte_level(ids: dict[str, int], merges: Iterable[Sequence[str]], rule: Rule) -> Any:
    pairs: list[Any] = [tuple(pair) for pair in merges]
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=rule.whole_words_first))
    split_by(backend, rule)
    backend.decoder = decoders.ByteLevel()
    return backend


def split_by(backend: Any, rule: Rule, has_space: bool = False) -> None:
    backend.normalizer = normalizers.NFC() if rule.composes_accents else None
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in rule.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=has_space, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
