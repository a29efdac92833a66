import pytest
import torch

import sharktank_like as stl
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.gguf.model import read_model
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_tokenizer
from sharktank_like.models.decoder import Model
from tests.helpers.common import error, random_tokens
from tests.helpers.gguf_files import AS_PUBLISHED, write_family
from tests.helpers.gguf_layouts import CASES, write_layout


@pytest.mark.parametrize("name", AS_PUBLISHED)
@torch.no_grad()
def test_eager_logits_match_transformers(name, tmp_path):
    model, tokens = write_family(name, tmp_path), random_tokens(48)
    expected = model(torch.tensor([tokens])).logits[0]
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_layout_of_its_own_matches_transformers(name, tmp_path):
    model, tokens = write_layout(name, tmp_path), random_tokens(48)
    expected = model(torch.tensor([tokens])).logits[0]
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


def test_baichuan_with_40_blocks_has_alibi(tmp_path):
    write_family("baichuan, 1, 13B", tmp_path, num_hidden_layers=40)
    tokens = random_tokens(16)
    expected = stl.LLM(tmp_path).logits(tokens)
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


def test_older_files_have_a_tensor_for_each_expert(tmp_path):
    write_family("mixtral", tmp_path)
    path = tmp_path / "model.gguf"
    metadata, tensors = read_parts(path)
    for name in [name for name in tensors if "_exps" in name]:
        for number, expert in enumerate(tensors.pop(name).as_torch()):
            tensors[name.replace("_exps", f".{number}")] = stl.PrimitiveTensor(expert)
    assert read_model(metadata, tensors, path).fingerprint() == stl.load(path).fingerprint()


def test_fused_blocks_are_split_without_decoding(tmp_path):
    write_family("falcon", tmp_path, "Q4_0", hidden_size=96)
    fused = read_parts(tmp_path / "model.gguf")[1]["blk.1.attn_qkv.weight"]
    keys = Model.of(stl.load(tmp_path / "model.gguf")).theta.tensor("blk.1.attn_k.weight")
    assert keys.layout == fused.layout
    assert keys.dequantize().equal(fused.dequantize()[96:112])


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", ["aB", "'s", "12345", "!"]),
        ("qwen2", ["aB", "'s", "1", "2", "3", "4", "5", "!"]),
        ("llama-bpe", ["aB", "'s", "123", "45", "!"]),
        ("llama4", ["a", "B's", "123", "45", "!"]),
        ("tekken", ["a", "B", "'s", "1", "2", "3", "4", "5", "!"]),
        ("falcon", ["aB", "'", "s", "123", "45", "!"]),
        ("bloom", ["aB's12345", "!"]),
    ],
)
def test_each_rule_splits_text_its_own_way(rule, words):
    text = "".join(words)
    pieces = sorted({text[i:j] for j in range(len(text) + 1) for i in range(j)}, key=len)
    merges = [f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, len(piece))]
    fields = {"model": "gpt2", "pre": rule, "tokens": pieces, "merges": merges}
    tokenizer = read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    assert [pieces[number] for number in tokenizer.encode(text)] == words
