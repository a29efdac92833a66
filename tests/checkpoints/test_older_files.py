"""`pytorch_model.bin`, and tokenizers from before `tokenizer.json`."""

import argparse
import base64
import fnmatch
import json
import shutil
import unicodedata

import huggingface_hub
import pytest
import safetensors.torch
import sentencepiece
import tiktoken
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import sharktank_like as stl
from sharktank_like.checkpoints.tokenizers.tokenizer_files import read_tokenizer
from tests.helpers.common import CHAT_TEMPLATE, TEXT, error, random_tokens
from tests.helpers.families import write, write_with_model
from tests.helpers.vocabularies import CORPUS, LIKE_LLAMA, train_pieces

SAMPLES = [
    TEXT,
    "\nA line  \n",
    " One  space first,   then more\n\n\tand I'LL add 12345 ",
    "ﬁne cafe\u0301 🙂 世界<sep>a <sep> b",
    *CORPUS[300:400],
]


@pytest.fixture
def gpt2(tmp_path):
    """A folder with no weights, the state dict, and transformers' model."""
    model = write_with_model("gpt2", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    return tmp_path, model.state_dict(), model


@pytest.mark.parametrize("form", ["one file", "two files", "before torch 1.6"])
def test_torch_files(gpt2, form, caplog):
    (folder, state, model), tokens = gpt2, random_tokens(9)
    if form == "two files":
        files = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(state)}
        for file in set(files.values()):
            torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    else:
        is_zip = form == "one file"
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    expected = model(torch.tensor([tokens])).logits[0].detach()
    assert error(stl.LLM(folder).logits(tokens), expected) < 1e-4
    assert ("read into memory whole" in caplog.text) == (form == "before torch 1.6")


@pytest.mark.parametrize(
    ("content", "kept_bytes", "message"),
    [
        ({"options": argparse.Namespace()}, None, "holds objects other than tensors"),
        ({"step": 3}, None, "step in .* is a int, not a dense tensor"),
        ([torch.ones(1)], None, "holds a list"),
        ({"a": torch.ones(99)}, 300, "is truncated"),
        ({}, 0, "is damaged"),
    ],
)
def test_a_bad_torch_file_is_named(gpt2, content, kept_bytes, message):
    path = gpt2[0] / "pytorch_model.bin"
    torch.save(content, path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(stl.InputError, match=message):
        stl.load(path.parent)


def write_pieces(folder, settings=None, **options):
    (folder / "tokenizer.model").write_bytes(train_pieces(**options))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings or {}))
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    "options",
    [
        LIKE_LLAMA | {"user_defined_symbols": ["<sep>"]},
        LIKE_LLAMA | {"add_dummy_prefix": False, "remove_extra_whitespaces": True},
        {"model_type": "bpe"},
        {"model_type": "unigram"},
    ],
)
def test_sentencepiece(options, tmp_path):
    theirs, ours = write_pieces(tmp_path, **options), read_tokenizer(tmp_path)
    for text in SAMPLES:
        tokens = theirs.encode(text)
        assert ours.encode(text) == [theirs.bos_id(), *tokens], text
        if options.get("byte_fallback"):
            text = ours.detokenizer([])
            assert "".join(map(text.add, tokens)) + text.rest() == theirs.decode(tokens)


@pytest.mark.parametrize("settings", [{"legacy": False}, {"add_prefix_space": False}])
def test_settings_for_the_leading_space(settings, tmp_path):
    settings = settings | {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_pieces(tmp_path, settings, **LIKE_LLAMA)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), read_tokenizer(tmp_path)
    for text in ("the first</s>the second", " the space"):
        assert ours.encode(text) == theirs.encode(text)


def test_settings_rename_and_add_pieces(tmp_path):
    added = {"599": {"content": "<|user|>", "special": True}, "600": {"content": "<|new|>"}}
    settings = {
        "add_bos_token": False,
        "add_eos_token": True,
        "added_tokens_decoder": added,
        "chat_template": CHAT_TEMPLATE,
    }
    theirs, ours = write_pieces(tmp_path, settings, **LIKE_LLAMA), read_tokenizer(tmp_path)
    assert ours.encode("<|user|><|new|>") == [599, 600, theirs.eos_id()]
    assert ours.chat_template == CHAT_TEMPLATE


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """A folder with `vocab.json` and `merges.txt`."""
    backend, folder = tokenizers.ByteLevelBPETokenizer(), tmp_path_factory.mktemp("pairs")
    backend.train_from_iterator(CORPUS, 900, show_progress=False, special_tokens=["<|endoftext|>"])
    backend.save_model(str(folder))
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True}),
        ("gpt_neox", {}),
        ("qwen2", {"added_tokens_decoder": {"900": {"content": "<sep>", "special": True}}}),
    ],
)
def test_vocabulary_and_merges(pairs, family, settings, tmp_path):
    shutil.copytree(pairs, write(family, tmp_path), dirs_exist_ok=True)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), read_tokenizer(tmp_path)
    for text in [*SAMPLES, "a<|endoftext|>b"]:
        assert ours.encode(text) == theirs.encode(text), text


def write_ranks(pairs, path):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads((pairs / "vocab.json").read_text(encoding="utf-8"))
    ranks = {bytes(map(byte_of.get, text)): n - 1 for text, n in vocabulary.items() if n}
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    path.write_text("".join(lines))
    return ranks


def test_kimis_tiktoken(pairs, tmp_path):
    ranks = write_ranks(pairs, tmp_path / "tiktoken.model")
    added = {"899": {"content": "[BOS]", "special": True}, "901": {"content": "<|im_end|>"}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    cased = (f"{upper}*{lower}+", f"{upper}+{lower}*")
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in cased]
    rest = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    special = {"[BOS]": 899, "<|reserved_token_900|>": 900, "<|im_end|>": 901}
    pattern = "|".join([r"\p{Han}+", *words, rest])
    theirs = tiktoken.Encoding("k", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    ours = read_tokenizer(tmp_path)
    for text in [*SAMPLES, "a".join(special)]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all"), text


def test_tiktoken(pairs, tmp_path):
    ranks = write_ranks(pairs, tmp_path / "qwen.tiktoken")
    special = {"<|endoftext|>": 899, "<|im_end|>": 901, "<|extra_204|>": 1106}
    theirs = tiktoken.Encoding(
        "tiny", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens=special
    )
    ours = read_tokenizer(tmp_path)
    for text in [*SAMPLES, "a".join(special)]:
        composed = unicodedata.normalize("NFC", text)
        assert ours.encode(text) == theirs.encode(composed, allowed_special="all"), text


@pytest.mark.parametrize("name", ["tokenizer.model", "qwen.tiktoken", "vocab.json"])
def test_a_damaged_tokenizer_is_named(name, tmp_path):
    (write("gpt2", tmp_path) / name).write_text("not a tokenizer")
    with pytest.raises(stl.InputError, match=r"is damaged|is not valid JSON"):
        stl.load(tmp_path)


def test_an_unknown_way_of_splitting_words_is_not_guessed(pairs, tmp_path, caplog):
    shutil.copytree(pairs, write("bloom", tmp_path), dirs_exist_ok=True)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    assert read_tokenizer(tmp_path) is None
    assert caplog.text.count("only token ids will work") == 2


@pytest.mark.parametrize("has_newer_files", [False, True])
def test_older_files_are_downloaded_only_when_needed(pairs, has_newer_files, tmp_path, monkeypatch):
    remote, local = write("gpt2", tmp_path / "remote", has_newer_files), tmp_path / "local"
    shutil.copytree(pairs, remote, dirs_exist_ok=True)
    torch.save(
        safetensors.torch.load_file(remote / "model.safetensors"), remote / "pytorch_model.bin"
    )
    if not has_newer_files:
        (remote / "model.safetensors").unlink()

    def snapshot(name, allow_patterns):
        local.mkdir(exist_ok=True)
        for path in remote.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, local)
        return local

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda n, file: snapshot(n, [file]) / file
    )
    assert stl.load("someone/model").properties["tokenizer"]
    for name in ("pytorch_model.bin", "merges.txt"):
        assert (local / name).exists() != has_newer_files
