"""Small tokenizers of the two kinds that models have, in each form that they are published in."""

import argparse
import io
import json
from functools import cache
from pathlib import Path

import gguf
import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from tests.helpers.common import TEXT

CORPUS = [TEXT, *Path(argparse.__file__).read_text(encoding="utf-8").splitlines()]
LIKE_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
SIZE = 600


def train_pieces(**options):
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        vocab_size=SIZE,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return file.getvalue()


@cache
def llama_pieces():
    return train_pieces(**LIKE_LLAMA)


def piece_scores():
    model = sentencepiece.SentencePieceProcessor(model_proto=llama_pieces())
    return {model.id_to_piece(n): model.get_score(n) for n in range(SIZE)}


def byte_fallback():
    """As in Llama 2's `tokenizer.json`."""
    scores = piece_scores()
    ids = {piece: number for number, piece in enumerate(scores)}
    merges = generate_merges(ids, scores)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undo, decoders.Strip(" ", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


@cache
def _byte_level():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=SIZE,
        special_tokens=["<|endoftext|>", "<s>", "</s>"],
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*CORPUS, *["你好世界 déjà"] * 99], trainer)
    return backend.to_str()


def byte_level():
    """As in SmolLM2's. Some of its tokens end inside a character."""
    return tokenizers.Tokenizer.from_str(_byte_level())


def write_files(folder, form, family="llama", **settings):
    """A tokenizer and a `config.json` that names the family, without weights."""
    folder.mkdir(exist_ok=True)
    if form == "tokenizer.model":
        (folder / form).write_bytes(llama_pieces())
    else:
        {"byte fallback": byte_fallback, "byte level": byte_level}[form]().save(
            str(folder / "tokenizer.json")
        )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if family:
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return folder


def gguf_metadata(*more_tokens, **fields):
    """For the same pieces. `more_tokens` are pairs of a text and a type."""
    scores, kinds = piece_scores(), gguf.TokenType
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256]
    fields = {
        "model": "llama",
        "tokens": [*scores, *(text for text, _ in more_tokens)],
        "scores": [*scores.values(), *[0.0] * len(more_tokens)],
        "token_type": [*types, *[kinds.NORMAL] * (SIZE - 259), *(kind for _, kind in more_tokens)],
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **fields,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
