"""Rebuilds a tokenizer from GGUF metadata."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType

from sharktank_like.checkpoints.tokenizers import byte_pairs
from sharktank_like.checkpoints.tokenizers.byte_pairs import GPT2_WORDS, Rule
from sharktank_like.checkpoints.tokenizers.sentencepiece_files import by_scores, split_as_llama
from sharktank_like.checkpoints.tokenizers.tokenizer_settings import put_ends
from sharktank_like.models.families.settings import under
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer

_PREFIX = "tokenizer.ggml."
_NAMED_IDS = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
    "sep_token": "seperator_token_id",  # the format's own spelling
    "mask_token": "mask_token_id",
}
_END_IDS = [f"{kind}_token_id" for kind in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
# Many files list only one end token, so llama.cpp knows the others by their text.
_END_TEXTS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<EOT>", "_<EOT>"),
    *("[EOT]", "[EOS]", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
    *("<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>"),
}
_END_TEXTS_IF_CONTROL = ("</s>", "<eos>")  # to Qwen, the first is ordinary text
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")

# A file holds only the name of the rule that splits text into words.
_CASED_WORD = byte_pairs.cased_words()
_SIGNS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA4_WORDS = rf"{_CASED_WORD}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{{N}}{{1,3}}|{_SIGNS_AND_SPACES}"
_ASIAN_WORDS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK_SPLITS = [
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u10c7-\u10ff\ua78f-\uab6f\x{1d400}-\x{1d7ff}]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _ASIAN_WORDS,
    r"\p{N}+",
]
_DEEPSEEK3_SPLITS = [
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_BEGIN_WITH_BOS = (*_LLAMA3_NAMES, "tekken", "pixtral")
_RULES = {
    "default": Rule([r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}"]),
    "gpt-2": byte_pairs.GPT2,
    **dict.fromkeys(("olmo", "mpt"), byte_pairs.NEOX),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Rule([r"\p{N}", GPT2_WORDS])),
    "falcon": Rule([r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9]{3}"]),
    "bloom": Rule([r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"]),
    "tekken": Rule([rf"{_CASED_WORD}|\p{{N}}|{_SIGNS_AND_SPACES}"], whole_words_first=True),
    **dict.fromkeys(("llama4", "gpt-4o"), Rule([_LLAMA4_WORDS])),
    **dict.fromkeys((*_LLAMA3_NAMES, "pixtral", "glm4"), byte_pairs.LLAMA3),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Rule(byte_pairs.LLAMA3.splits)),
    "deepseek-llm": Rule(_DEEPSEEK_SPLITS),
    "deepseek-coder": Rule([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN_WORDS, r"\p{N}"]),
    "deepseek-v3": Rule(_DEEPSEEK3_SPLITS),
    "kimi-k2": byte_pairs.KIMI,
    "qwen35": byte_pairs.QWEN35,
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), byte_pairs.QWEN),
}


def read_tokenizer(metadata: Mapping[str, Any]) -> Tokenizer | None:
    fields = under(_PREFIX, metadata)
    kind, rule = fields.get("model"), fields.setdefault("pre", "default")
    if kind in (None, "none", "no_vocab"):
        return None
    if kind not in ("llama", "gemma4") and not (kind == "gpt2" and str(rule) in _RULES):
        notice(
            f"the tokenizer {kind!r} with the rule {rule!r} is unknown; only token ids will work"
        )
        return None
    if kind == "gemma4":  # the first files say otherwise, and llama.cpp overrules them too
        fields["add_bos_token"] = True
    if kind == "gpt2" and rule == "default":
        notice("the GGUF names no rule for splitting text, so it is split as llama.cpp guesses")
    try:
        backend = _build(fields)
        name = str(metadata.get("general.name")).lower()
        special = _add_special_tokens(backend, fields, "phi-3" in name or "phi3" in name)
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"the GGUF's tokenizer is damaged: {error!r}") from None
    template, for_tools = (metadata.get(f"tokenizer.chat_template{s}") for s in ("", ".tool_use"))
    return Tokenizer(backend.to_str(), template, special, for_tools)


def read_end_tokens(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    fields = under(_PREFIX, metadata)
    listed = [fields[key] for key in _END_IDS if key in fields]
    try:
        return tuple(dict.fromkeys([*listed, *_ends_by_text(fields).values()]))
    except TypeError as error:
        raise InputError(f"the GGUF's tokenizer is damaged: {error!r}") from None


def _ends_by_text(fields: Mapping[str, Any]) -> dict[str, int]:
    tokens, kinds = fields.get("tokens"), fields.get("token_type")
    if not isinstance(tokens, list):
        return {}
    control = {n for n, kind in enumerate(kinds or ()) if kind == TokenType.CONTROL}
    ends = {
        text: number
        for number, text in enumerate(tokens)
        if text in _END_TEXTS or (text in _END_TEXTS_IF_CONTROL and number in control)
    }
    if "<|return|>" in ends or "<|flush|>" in ends:  # then it only ends a part of the reply
        ends.pop("<|end|>", None)
    return ends


def _build(fields: Mapping[str, Any]) -> Any:
    tokens = fields["tokens"]
    ids = {token: number for number, token in enumerate(tokens)}
    if fields["model"] == "gpt2":
        merges = [merge.split(" ") for merge in fields["merges"]]
        return byte_pairs.byte_level(ids, merges, _RULES[fields["pre"]])
    if fields["model"] == "gemma4":  # SentencePiece's tokens, with merges in place of scores
        pairs = [tuple(merge.split(" ")) for merge in fields["merges"]]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, byte_fallback=True))
        split_as_llama(backend, has_space=False)
        return backend
    scores = {token: fields["scores"][number] for token, number in ids.items()}
    backend = by_scores(ids, scores, tokens[fields.get("unknown_token_id", 0)], has_bytes=True)
    split_as_llama(backend, bool(fields.get("add_space_prefix", True)))
    return backend


def _add_special_tokens(backend: Any, fields: Mapping[str, Any], strips: bool) -> dict[str, str]:
    """With `strips` they swallow the spaces after them. Only a model's name tells of that."""
    tokens = fields["tokens"]
    added = [
        tokenizers.AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips and token not in _KEEP_SPACES,
        )
        for token, kind in zip(tokens, fields.get("token_type", ()), strict=False)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    backend.add_tokens(added)
    special = {token.content for token in added if token.special}
    # Some files give the end tokens another type.
    backend.add_special_tokens([text for text in _ends_by_text(fields) if text not in special])
    ids = {  # some files give an id past the vocabulary for a token that they lack
        name: fields[key]
        for name, key in _NAMED_IDS.items()
        if key in fields and (name in ("bos_token", "eos_token") or 0 <= fields[key] < len(tokens))
    }
    bos_by_default = fields["model"] != "gpt2" or fields["pre"] in _BEGIN_WITH_BOS
    usual = {"bos_token": bos_by_default, "eos_token": False}
    around = [name for name in usual if name in ids and fields.get(f"add_{name}", usual[name])]
    put_ends(backend, {name: (tokens[ids[name]], ids[name]) for name in around})
    return {name: tokens[number] for name, number in ids.items()}
