"""Where generation stops, and what becomes of the publisher's settings."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.bundle.folder import Bundle
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_end_tokens, read_tokenizer
from sharktank_like.models.decoder import Model
from sharktank_like.runtime.sampling import Sampling
from tests.helpers.common import edited_copy, exported, random_tokens, reference_model
from tests.helpers.vocabularies import SIZE, gguf_metadata

PROMPT = random_tokens(30)
SETTINGS = {"repetition_penalty": 1.3, "do_sample": True, "temperature": 0.6, "min_p": 0.1}
CONTROL, NORMAL = gguf.TokenType.CONTROL, gguf.TokenType.NORMAL


@pytest.fixture(scope="module")
def source(llama, tmp_path_factory):
    folder = edited_copy(llama, tmp_path_factory.mktemp("settings") / "m")
    more = {"eos_token_id": [1, 300], "pad_token_id": 0, "top_p": 1.0, "use_cache": True}
    (folder / "generation_config.json").write_text(json.dumps(SETTINGS | more))
    return folder


def their_tokens(folder, **options):
    options = {"max_new_tokens": 60, "do_sample": False, "eos_token_id": None, **options}
    return reference_model(folder).generate(torch.tensor([PROMPT]), **options)[0, 30:].tolist()


def our_tokens(source, **options):
    return stl.LLM(source).generate(PROMPT, max_new_tokens=60, ignore_eos=True, **options)


@pytest.mark.parametrize("penalty", [1.3, 0.8])
def test_the_penalty_is_transformers_own(llama, float_bundle, penalty):
    expected = their_tokens(llama, repetition_penalty=penalty)
    assert expected != their_tokens(llama)
    for model in (llama, float_bundle):
        assert our_tokens(model, repetition_penalty=penalty) == expected


def test_the_penalty_finds_its_tokens_among_the_top_ones():
    logits, ids = np.array([4, 3, -2], "f"), np.array([9, 5, 7])
    assert Sampling(repetition_penalty=2).penalize(logits, ids, [7, 9, 9]).tolist() == [2, 3, -4]


def test_the_models_penalty_applies_unless_another_is_given(source, llama):
    assert our_tokens(source) == their_tokens(source) != their_tokens(llama)
    assert our_tokens(source, repetition_penalty=1) == their_tokens(llama)


def test_settings_that_are_not_applied_are_named_once(source, caplog):
    llm = stl.LLM(source)
    for _ in range(2):
        llm.generate(PROMPT, max_new_tokens=1, temperature=0.9)
    assert [m.partition("applied: ")[2] for m in caplog.messages] == ["min_p=0.1"]
    llm.generate(PROMPT, max_new_tokens=1)
    assert caplog.messages[-1].endswith("not applied: do_sample=True, temperature=0.6")


def test_settings_survive_each_format(source, tmp_path, command):
    stl.quantize(source).save(tmp_path / "m.irpa")
    assert exported(tmp_path / "m.irpa", tmp_path / "b").manifest.generation_config == SETTINGS
    assert Bundle(tmp_path / "b").manifest.end_tokens == (1, 300)
    for _ in range(2):
        assert (
            command("quantize", source, "-o", tmp_path / "c", "--format=compressed-tensors")[0] == 0
        )
    theirs = transformers.GenerationConfig.from_pretrained(tmp_path / "c")
    assert (theirs.repetition_penalty, theirs.eos_token_id) == (1.3, [1, 300])
    assert Model.of(stl.load(tmp_path / "c")).generation_config == SETTINGS


def test_settings_in_an_older_config_and_beside_a_torch_file(source, llama, tmp_path):
    older = edited_copy(llama, tmp_path / "m", {"repetition_penalty": 1.2, "top_k": 50})
    (older / "generation_config.json").unlink()
    assert Model.of(stl.load(older)).generation_config == {"repetition_penalty": 1.2}
    folder = edited_copy(source, tmp_path / "t")
    torch.save(reference_model(source).state_dict(), folder / "weights.pt")
    model = Model.of(stl.load(folder / "weights.pt"))
    assert (model.generation_config, model.end_tokens) == (SETTINGS, (1, 300))


def test_settings_in_a_gguf(llama, tmp_path, monkeypatch):
    write = gguf.GGUFWriter.write_header_to_file

    def with_settings(writer, *arguments):
        writer.add_sampling_temp(0.6)
        writer.add_sampling_penalty_repeat(1.3)
        write(writer, *arguments)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", with_settings)
    write_gguf(llama, tmp_path / "m.gguf")
    found = Model.of(stl.load(tmp_path / "m.gguf")).generation_config
    assert found == {"temperature": 0.6, "repetition_penalty": 1.3, "do_sample": True}


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ({"<|end_of_text|>": CONTROL, "<|eot_id|>": CONTROL, "<|im_end|>": NORMAL}, [0, 1, 2]),
        ({"<|im_start|>": CONTROL, "<end_of_turn>": CONTROL, "<eos>": NORMAL}, [1]),
        ({"<|end|>": CONTROL}, [0]),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL, "<|call|>": CONTROL}, [1, 2]),
    ],
)
def test_a_ggufs_end_tokens_are_known_by_their_text(tokens, ends):
    metadata = gguf_metadata(*tokens.items(), eot_token_id=7)
    assert read_end_tokens(metadata) == (2, 7, *(SIZE + end for end in ends))
    last = list(tokens)[ends[-1]]
    assert read_tokenizer(metadata).encode(last, special_tokens=False) == [SIZE + ends[-1]]
