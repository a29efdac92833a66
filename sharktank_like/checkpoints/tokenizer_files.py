"""Finds a folder's tokenizer. Older files are converted to what a `tokenizer.json` would hold."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from sharktank_like.checkpoints import byte_pairs, sentencepiece_files
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_json
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import DEFINITION_FILE, SETTINGS_FILE, Tokenizer

_PIECES, _RANKS, _VOCABULARY, _MERGES = (
    "tokenizer.model",
    "qwen.tiktoken",
    "vocab.json",
    "merges.txt",
)
_ADDED_TOKENS = "added_tokens.json"
OLDER_FILES = (_PIECES, _RANKS, _VOCABULARY, _MERGES, _ADDED_TOKENS)

# Neither tiktoken's file nor vocab.json says how text is split into words.
_RULES = {
    "gpt2": byte_pairs.GPT2,
    "gptj": byte_pairs.GPT2,
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), byte_pairs.QWEN),
}
_RULES_OF_CLASSES = {"GPT2Tokenizer": byte_pairs.GPT2, "Qwen2Tokenizer": byte_pairs.QWEN}
_END_OF_TEXT = "<|endoftext|>"
_QWEN_SPECIAL_TOKENS = (
    _END_OF_TEXT,
    "<|im_start|>",
    "<|im_end|>",
    *(f"<|extra_{number}|>" for number in range(205)),
)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if (folder / DEFINITION_FILE).exists():
        return Tokenizer.from_folder(folder)
    try:
        backend = _convert(folder)
    except InputError:
        raise
    except Exception as error:  # the libraries raise nothing more specific
        raise InputError(f"the tokenizer in {folder} is damaged: {error!r}") from None
    return None if backend is None else Tokenizer.from_folder(folder, backend.to_str())


def _convert(folder: Path) -> Any:
    settings = read_json(folder / SETTINGS_FILE) if (folder / SETTINGS_FILE).exists() else {}
    added = _added_tokens(folder, settings)
    names = {number: token.content for number, token in added.items()}
    ends = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT}
    if (folder / _PIECES).exists() and not byte_pairs.holds_ranks(folder / _PIECES):
        backend, ends = sentencepiece_files.read_pieces(folder / _PIECES, names, settings)
        settings = {"add_bos_token": "bos_token" in ends} | settings
    elif (folder / _RANKS).exists():
        backend = byte_pairs.read_ranks(folder / _RANKS, byte_pairs.QWEN)
        backend.add_special_tokens(list(_QWEN_SPECIAL_TOKENS))
    elif (folder / _VOCABULARY).exists() and (rule := _find_rule(folder, settings)):
        has_space = bool(settings.get("add_prefix_space"))
        paths = folder / _VOCABULARY, folder / _MERGES
        backend = byte_pairs.read_merges(*paths, rule, names, has_space)
        if backend.token_to_id(_END_OF_TEXT) is not None:
            backend.add_special_tokens([_END_OF_TEXT])
    else:
        for path in (*folder.glob(_PIECES), *folder.glob(_VOCABULARY), *folder.glob("*.tiktoken")):
            notice(f"how text is split for {path} is unknown, so only token ids will work")
        return None
    backend.add_tokens([added[number] for number in sorted(added)])
    for number, text in names.items():
        if backend.token_to_id(text) != number:
            raise InputError(f"the tokenizer in {folder} cannot give {text!r} the id {number}")
    _add_ends(backend, ends, settings)
    return backend


def _find_rule(folder: Path, settings: dict[str, Any]) -> byte_pairs.Rule | None:
    if "tokenizer_class" in settings:
        return _RULES_OF_CLASSES.get(str(settings["tokenizer_class"]).removesuffix("Fast"))
    return _RULES.get(read_json(folder / "config.json")["model_type"])


def _added_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, Any]:
    listed = read_json(folder / _ADDED_TOKENS) if (folder / _ADDED_TOKENS).exists() else {}
    records = {number: {"content": text} for text, number in listed.items()}
    records |= {int(n): record for n, record in settings.get("added_tokens_decoder", {}).items()}
    flags = ("special", "lstrip", "rstrip", "single_word")
    return {
        number: tokenizers.AddedToken(
            record["content"], normalized=False, **{key: bool(record.get(key)) for key in flags}
        )
        for number, record in records.items()
    }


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
