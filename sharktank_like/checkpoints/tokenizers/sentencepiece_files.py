"""Converts a SentencePiece model, so that running needs only the `tokenizers` library."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from sharktank_like.checkpoints.tokenizers.byte_pairs import merges_of
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import require_file

_SPACE = "▁"


def read_pieces(
    path: Path, added: Mapping[int, str], settings: Mapping[str, Any]
) -> tuple[Any, dict[str, str]]:
    """The tokenizer, and its special tokens by name. `added` renames or appends pieces."""
    from sentencepiece import sentencepiece_model_pb2

    require_file(path)
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    trained, kinds = proto.trainer_spec, proto.SentencePiece
    if not proto.pieces:
        raise InputError(f"{path} is not a SentencePiece model: it has no pieces")
    if trained.model_type not in (trained.BPE, trained.UNIGRAM):
        raise InputError(f"{path} is neither a BPE nor a unigram model")
    if trained.treat_whitespace_as_suffix:
        raise InputError(f"{path}: treat_whitespace_as_suffix is not supported")

    texts = {number: piece.piece for number, piece in enumerate(proto.pieces)} | dict(added)
    scores = {number: piece.score for number, piece in enumerate(proto.pieces)}

    def numbers_of(*types: int) -> list[int]:
        return [n for n, piece in enumerate(proto.pieces) if piece.type in types and n not in added]

    symbols = [texts[number] for number in numbers_of(kinds.USER_DEFINED)]
    if trained.model_type == trained.BPE:
        ids = {text: number for number, text in texts.items()}
        merged = {texts[number]: scores[number] for number in numbers_of(kinds.NORMAL)}
        backend = by_scores(ids, merged, texts[trained.unk_id], trained.byte_fallback)
        backend.model.ignore_merges = bool(symbols)
    else:
        pieces = [(texts[number], score) for number, score in scores.items()]
        model = models.Unigram(pieces, trained.unk_id, trained.byte_fallback)
        backend = tokenizers.Tokenizer(model)
    _set_spacing(backend, proto.normalizer_spec, symbols, settings)
    backend.add_special_tokens([texts[n] for n in numbers_of(kinds.CONTROL, kinds.UNKNOWN)])
    ends = {"bos_token": trained.bos_id, "eos_token": trained.eos_id, "unk_token": trained.unk_id}
    return backend, {name: texts[number] for name, number in ends.items() if number in texts}


def by_scores(ids: dict[str, int], scores: dict[str, float], unknown: str, has_bytes: bool) -> Any:
    """SentencePiece joins the pair whose result scores highest, which is BPE in that order."""
    merges = merges_of(sorted(scores, key=lambda token: -scores[token]))
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes)
    return tokenizers.Tokenizer(model)


def split_as_llama(backend: Any, has_space: bool, is_legacy: bool = False) -> None:
    """A space goes before the text. The legacy way puts one after each special token too."""
    where = "never" if not has_space else "always" if is_legacy else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, where, split=False)
    _set_decoder(backend, has_space)


def split_as_gemma(backend: Any) -> None:
    """Spaces are replaced before added tokens are looked for, and none goes before the text."""
    backend.normalizer = normalizers.Replace(" ", _SPACE)
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    _set_decoder(backend, has_prefix=False)


def _set_spacing(backend: Any, spec: Any, symbols: list[str], settings: Mapping[str, Any]) -> None:
    has_prefix = spec.add_dummy_prefix and settings.get("add_prefix_space") is not False
    steps, splits = list[Any](), list[Any]()
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +(?= |\z)"), ""))
    if has_prefix and settings.get("legacy") is False:  # then no space follows a special token
        splits.append(pre_tokenizers.Metaspace(_SPACE, "first", split=False))
    elif has_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    if symbols:  # these never join a neighbour
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.pre_tokenizer = pre_tokenizers.Sequence(splits)
    _set_decoder(backend, has_prefix)


def _set_decoder(backend: Any, has_prefix: bool) -> None:
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", int(has_prefix))])
