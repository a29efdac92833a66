import pytest
import tokenizers
import torch

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_tokenizer
from sharktank_like.models.decoder import Model
from tests.helpers.common import (
    TEXT,
    edited_copy,
    error,
    random_tokens,
    reference_logits,
    write_llama,
)
from tests.helpers.llamas import VARIANTS


@pytest.mark.parametrize(
    ("variant", "kind"),
    [
        ("grouped queries and biases", "F32"),
        ("tied", "F32"),
        ("own head size", "F32"),
        ("linear rope", "F32"),
        ("llama 3 rope", "F32"),
        ("bfloat16", "BF16"),
    ],
)
def test_eager_logits_match_transformers(variant, kind, tmp_path):
    folder, tokens = write_llama(tmp_path / "hf", **VARIANTS[variant]), random_tokens(64)
    write_gguf(folder, tmp_path / "m.gguf", kind)
    assert (
        error(stl.LLM(tmp_path / "m.gguf").logits(tokens), reference_logits(folder, tokens)) < 1e-4
    )


def test_rows_of_q_and_k_come_back_exactly(llama, tmp_path):
    def number_the_rows(state):
        for name, tensor in state.items():
            if "q_proj" in name or "k_proj" in name:
                tensor.view(len(tensor), -1)[:] = torch.arange(len(tensor))[:, None]

    write_gguf(edited_copy(llama, tmp_path / "hf", tensors=number_the_rows), tmp_path / "m.gguf")
    block = stl.load(tmp_path / "m.gguf").root_theta("blk", 1)
    for node, rows in (("attn_q", 72), ("attn_k", 24)):
        assert block.tensor(node, "weight").dequantize()[:, 5].tolist() == list(range(rows))
        assert block.tensor(node, "bias").dequantize().tolist() == list(range(rows))


def test_the_tokenizer_comes_from_the_metadata(llama, tmp_path):
    write_gguf(llama, tmp_path / "m.gguf")
    ours, theirs = (Model.of(stl.load(source)) for source in (tmp_path / "m.gguf", llama))
    messages = [{"role": "user", "content": TEXT}]
    assert ours.end_tokens == theirs.end_tokens == (1,)
    assert ours.tokenizer.encode_chat(messages, reply=True) == theirs.tokenizer.encode_chat(
        messages, reply=True
    )


def test_a_sentencepiece_vocabulary_merges_by_score():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    fields = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "<0xC3>", "<0xA9>", *pieces],
        "scores": [0, 0, 0, 0, *pieces.values()],
        "token_type": [2, 3, 6, 6] + [1] * len(pieces),
        "bos_token_id": 1,
    }
    tokenizer = read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    ids = tokenizer.encode("abc é")
    assert [fields["tokens"][i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizers.Tokenizer.from_str(tokenizer.definition).decode(ids) == "abc é"


def test_three_parts_load_like_one(llama, tmp_path):
    write_gguf(llama, tmp_path / "whole.gguf")
    write_gguf(llama, tmp_path / "m.gguf", tensors_per_part=20)
    first, second, _ = sorted(tmp_path.glob("m-*.gguf"))
    assert stl.load(first).fingerprint() == stl.load(tmp_path / "whole.gguf").fingerprint()
    second.unlink()
    with pytest.raises(stl.InputError, match=r"m-00002-of-00003\.gguf is missing"):
        stl.load(first)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], "truncated: it ends inside output.weight"),
        (lambda data: data[:300], "truncated or damaged"),
        (lambda data: data[:4] + data[4:8][::-1] + data[8:], "big-endian"),
        (lambda data: data[:4] + b"\1" + data[5:], "not GGUF of version 2 or 3"),
        (lambda data: data.replace(b"blk.2.ffn_up", b"blk.1.ffn_up"), "up.weight is there twice"),
        (lambda data: data.replace(b"bos_token_id", b"eos_token_id"), "has a key twice"),
        (lambda data: data.replace(b"llama", b"mamba"), "general.architecture = 'mamba'"),
        (lambda data: data.replace(b"rope.freq_base", b"rope.mysterion"), "llama.rope.mysterion"),
        (
            lambda data: data.replace(b"blk.2.ffn_up.weight", b"blk.2.ffn_op.weight"),
            "ffn_up.weight is missing",
        ),
    ],
)
def test_a_damaged_file_is_named(llama, tmp_path, damage, message):
    path = tmp_path / "m.gguf"
    write_gguf(llama, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(stl.InputError, match=message):
        stl.load(path)
