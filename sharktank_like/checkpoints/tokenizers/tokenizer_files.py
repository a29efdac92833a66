"""Finds a folder's tokenizer. Older files are converted to what a `tokenizer.json` would hold."""

from pathlib import Path
from typing import Any

from tokenizers import processors

from sharktank_like.checkpoints.tokenizers import (
    byte_pairs,
    sentencepiece_files,
    tokenizer_settings,
)
from sharktank_like.checkpoints.tokenizers.tokenizer_settings import END_OF_TEXT
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import DEFINITION_FILE, Tokenizer, parse_definition

_PIECES, _RANKS, _VOCABULARY, _MERGES = (
    "tokenizer.model",
    "qwen.tiktoken",
    "vocab.json",
    "merges.txt",
)
OLDER_FILES = (_PIECES, _RANKS, _VOCABULARY, _MERGES)

# Neither tiktoken's file nor vocab.json says how text is split into words.
_RULES = {tokenizer_settings.GPT2: byte_pairs.GPT2, tokenizer_settings.QWEN: byte_pairs.QWEN}
_QWEN_SPECIAL_TOKENS = (
    END_OF_TEXT,
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{number}|>" for number in range(205)),
)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    try:
        settings = tokenizer_settings.read_settings(folder)
        read = _complete if (folder / DEFINITION_FILE).exists() else _convert
        definition = read(folder, settings)
    except InputError:
        raise
    except Exception as error:  # the libraries raise nothing more specific
        raise InputError(f"the tokenizer in {folder} is damaged: {error!r}") from None
    return None if definition is None else Tokenizer.from_settings(definition, settings, folder)


def _complete(folder: Path, settings: dict[str, Any]) -> str | None:
    definition = read_text(folder / DEFINITION_FILE)
    try:
        backend = parse_definition(definition)
    except InputError as error:
        notice(f"{error}; only token ids will work")
        return definition
    tokenizer_settings.apply_class(backend, settings)
    added = tokenizer_settings.numbered_tokens(folder, settings)
    if "added_tokens_decoder" not in settings:  # then the file's own flags hold
        added = {n: t for n, t in added.items() if n not in backend.get_added_tokens_decoder()}
    backend.add_tokens(list(added.values()))
    if moved := [t.content for n, t in added.items() if backend.token_to_id(t.content) != n]:
        notice(
            f"{len(moved)} added tokens, such as {moved[0]!r}, get other ids than the files in "
            f"{folder} list, as they do in transformers"
        )
    tokenizer_settings.add_special_tokens(backend, settings)
    return backend.to_str()


def _convert(folder: Path, settings: dict[str, Any]) -> str | None:
    added = tokenizer_settings.numbered_tokens(folder, settings, normalized=False)
    names = {number: token.content for number, token in added.items()}
    ends = {"bos_token": END_OF_TEXT, "eos_token": END_OF_TEXT}
    if (folder / _PIECES).exists() and not byte_pairs.holds_ranks(folder / _PIECES):
        backend, ends = sentencepiece_files.read_pieces(folder / _PIECES, names, settings)
        settings |= {"add_bos_token": "bos_token" in ends, **ends} | settings
    elif (folder / _RANKS).exists():
        backend = byte_pairs.read_ranks(folder / _RANKS, byte_pairs.QWEN)
        backend.add_special_tokens(list(_QWEN_SPECIAL_TOKENS))
    elif (folder / _VOCABULARY).exists() and (rule := _RULES.get(settings["tokenizer_class"])):
        backend = byte_pairs.read_merges(folder / _VOCABULARY, folder / _MERGES, rule, names)
    else:
        for path in (*folder.glob(_PIECES), *folder.glob(_VOCABULARY), *folder.glob("*.tiktoken")):
            notice(f"how text is split for {path} is unknown, so only token ids will work")
        return None
    tokenizer_settings.apply_class(backend, settings)
    backend.add_tokens(list(added.values()))
    for number, text in names.items():
        if backend.token_to_id(text) != number:
            raise InputError(f"the tokenizer in {folder} cannot give {text!r} the id {number}")
    tokenizer_settings.add_special_tokens(backend, settings)
    _add_ends(backend, ends, settings)
    return backend.to_str()


def _add_ends(backend: Any, defaults: dict[str, str], settings: dict[str, Any]) -> None:
    """Has the tokenizer put the start and end tokens around a text, where the settings say so."""
    ends = {}
    for name in ("bos_token", "eos_token"):
        if settings.get(f"add_{name}"):
            token = settings.get(name) or defaults[name]
            ends[name] = token["content"] if isinstance(token, dict) else token
    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos_token", "$A", "eos_token") if part in (*ends, "$A")],
        special_tokens=[
            {"id": name, "ids": [backend.token_to_id(text)], "tokens": [text]}
            for name, text in ends.items()
        ],
    )
