"""What `transformers` makes of a tokenizer's settings, beyond what `tokenizer.json` holds."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from sharktank_like.checkpoints.tokenizers import byte_pairs
from sharktank_like.checkpoints.tokenizers.sentencepiece_files import split_as_gemma, split_as_llama
from sharktank_like.models.families import known_families
from sharktank_like.support.files import read_json
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import SETTINGS_FILE, TEMPLATE_FILES

SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE = "special_tokens_map.json", "added_tokens.json"
FILES = (SETTINGS_FILE, SPECIAL_TOKENS_FILE, ADDED_TOKENS_FILE, *TEMPLATE_FILES.values())
GPT2, QWEN, LLAMA = "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer"
QWEN35, NEOX, GEMMA = "Qwen3_5Tokenizer", "GPTNeoXTokenizer", "GemmaTokenizer"
END_OF_TEXT = "<|endoftext|>"
RULES = {
    GPT2: byte_pairs.GPT2,
    NEOX: byte_pairs.NEOX,
    QWEN: byte_pairs.QWEN,
    QWEN35: byte_pairs.QWEN35,
}
"""How each class splits text into words, which a `vocab.json` does not say."""

_USUAL_TOKENS = {
    GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    NEOX: dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
    | {"pad_token": "<|padding|>"},
    QWEN: dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
    QWEN35: dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
    GEMMA: {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_LISTS = ("extra_special_tokens", "additional_special_tokens")
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def read_settings(folder: Path) -> dict[str, Any]:
    """All files merged, with the `tokenizer_class` that `AutoTokenizer` takes."""
    settings, config = _read(folder / SETTINGS_FILE), _read(folder / "config.json")
    family = known_families().get(str(config.get("model_type")))
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "")
    kind = named.removesuffix("Fast") or None
    if family and (family.forces_tokenizer or not kind):
        kind = family.tokenizer_class
    older = _read(folder / SPECIAL_TOKENS_FILE)
    settings = older | settings if "added_tokens_decoder" in settings else settings | older
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings.pop("extra_special_tokens")
    if settings.get("split_special_tokens"):
        notice(f"split_special_tokens in {folder / SETTINGS_FILE} is not applied")
    return settings | {"tokenizer_class": kind}


def numbered_tokens(folder: Path, settings: dict[str, Any], **flags: bool) -> dict[int, AddedToken]:
    """The added tokens that the files give an id. `flags` win over the files' own."""
    special = {token.content for token in _special_tokens(settings)}
    records = {
        number: {"content": text, "special": text in special}
        for text, number in _read(folder / ADDED_TOKENS_FILE).items()
    }
    records |= {int(n): record for n, record in settings.get("added_tokens_decoder", {}).items()}
    return {number: _added_token(records[number] | flags) for number in sorted(records)}


def add_special_tokens(backend: Any, settings: dict[str, Any]) -> None:
    """Those that the settings name, and that are not added tokens yet."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([t for t in _special_tokens(settings) if t.content not in known])


def apply_class(backend: Any, settings: dict[str, Any]) -> None:
    """Some classes split text their own way, whatever the file says, and have usual tokens."""
    kind, has_space = settings["tokenizer_class"], settings.get("add_prefix_space")
    is_byte_level = backend.decoder is not None and "ByteLevel" in _types(backend.decoder)
    if kind in (GPT2, NEOX) and is_byte_level:
        backend.normalizer = normalizers.NFC() if kind == NEOX else None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(has_space))
    elif kind in (QWEN, QWEN35) and is_byte_level:
        byte_pairs.split_by(backend, RULES[kind], bool(has_space))
    elif kind == GEMMA and getattr(backend.model, "byte_fallback", False):
        split_as_gemma(backend)
    elif kind == LLAMA and getattr(backend.model, "byte_fallback", False):
        split_as_llama(backend, has_space is not False, bool(settings.get("legacy")))
    else:
        return
    settings |= _USUAL_TOKENS[kind] | settings


def put_ends(backend: Any, ends: dict[str, tuple[str, int]]) -> None:
    """Has the tokenizer put `bos_token` and `eos_token`, each a text and an id, around a text."""
    backend.post_processor = processors.TemplateProcessing(
        single=[part for part in ("bos_token", "$A", "eos_token") if part in (*ends, "$A")],
        special_tokens=[{"id": name, "ids": [n], "tokens": [t]} for name, (t, n) in ends.items()],
    )


def _special_tokens(settings: dict[str, Any]) -> list[AddedToken]:
    named = [token for name, token in settings.items() if name.endswith("_token")]
    listed: list[Any] = next(filter(None, map(settings.get, _LISTS)), [])
    records = ({"content": t} if isinstance(t, str) else t for t in [*named, *listed] if t)
    return [_added_token(r | {"special": True}) for r in records if isinstance(r, dict)]


def _added_token(record: dict[str, Any]) -> AddedToken:
    return AddedToken(record["content"], **{flag: bool(record.get(flag)) for flag in _FLAGS})


def _types(step: Any) -> list[str]:
    record = json.loads(step.__getstate__())
    return [each["type"] for each in record.get("decoders", [record])]


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
