"""Finds a folder's tokenizer. Older files are converted to what a `tokenizer.json` would hold."""

from pathlib import Path
from typing import Any

from sharktank_like.checkpoints.tokenizers import byte_pairs, tokenizer_settings
from sharktank_like.checkpoints.tokenizers.sentencepiece_files import read_pieces
from sharktank_like.checkpoints.tokenizers.tokenizer_settings import END_OF_TEXT, RULES
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import DEFINITION_FILE, Tokenizer, parse_definition

_PIECES, _RANKS, _KIMI_RANKS = "tokenizer.model", "qwen.tiktoken", "tiktoken.model"
_VOCABULARY, _MERGES = "vocab.json", "merges.txt"
FILES = (DEFINITION_FILE, *tokenizer_settings.FILES)
OLDER_FILES = (_PIECES, _RANKS, _KIMI_RANKS, _VOCABULARY, _MERGES)

_QWEN_TOKENS = [END_OF_TEXT, "<|im_start|>", "<|im_end|>", *(f"<|extra_{n}|>" for n in range(205))]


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
        backend, ends = read_pieces(folder / _PIECES, names, settings)
        settings |= {"add_bos_token": "bos_token" in ends, **ends} | settings
    elif (folder / _RANKS).exists():
        backend = byte_pairs.read_ranks(folder / _RANKS, byte_pairs.QWEN)
        backend.add_special_tokens(_QWEN_TOKENS)
    elif (folder / _KIMI_RANKS).exists() and settings["tokenizer_class"] == "TikTokenTokenizer":
        backend = byte_pairs.read_ranks(folder / _KIMI_RANKS, byte_pairs.KIMI)
        reserved = range(backend.get_vocab_size(), backend.get_vocab_size() + 256)
        backend.add_special_tokens([names.get(n, f"<|reserved_token_{n}|>") for n in reserved])
    elif (folder / _VOCABULARY).exists() and (rule := RULES.get(settings["tokenizer_class"])):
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
    around = {}
    for name in ("bos_token", "eos_token"):
        if settings.get(f"add_{name}"):
            token = settings.get(name) or ends[name]
            text = token["content"] if isinstance(token, dict) else token
            around[name] = text, backend.token_to_id(text)
    tokenizer_settings.put_ends(backend, around)
    return backend.to_str()
