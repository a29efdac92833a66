"""Hugging Face models that are not our decoders load safely, and torch.export takes them."""

import json
import os
import shutil
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._pytree import tree_leaves

import sharktank_like as stl
from sharktank_like.checkpoints.hf.modules import is_torch_module, load_hub_module
from sharktank_like.models.families import FAMILIES
from tests.helpers.common import edited_copy, slow_but
from tests.helpers.hub_models import MODELS, write

OWN_CODE = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    write("bert", folder)
    return folder


def resized(loaded, batch, longest):
    """The example with another batch size, and the shortest or the longest text."""
    kwargs = dict(loaded.kwargs)
    for key, axes in loaded.dynamic_shapes.items():
        for axis, dim in (axes or {}).items():
            size = batch if axis == 0 else dim.max if longest else 1
            kwargs[key] = kwargs[key].index_select(axis, torch.arange(size) % 2)
    return kwargs


@pytest.mark.parametrize(
    "case", slow_but(["bert", "whisper encoder"], [*MODELS, "whisper encoder", "t5 encoder"])
)
def test_a_model_exports_for_any_batch_and_length(case, tmp_path, monkeypatch):
    name, _, part = case.partition(" ")
    monkeypatch.delitem(FAMILIES, name, raising=False)  # Gemma stands for a decoder that we lack
    original = write(name, tmp_path)
    assert is_torch_module(tmp_path)
    loaded = load_hub_module(tmp_path, part or None)
    program = torch.export.export(
        loaded.module, (), loaded.kwargs, dynamic_shapes=loaded.dynamic_shapes, strict=False
    ).module()
    reference = original.get_encoder() if part else original
    for kwargs in (loaded.kwargs, resized(loaded, 1, False), resized(loaded, 3, True)):
        with torch.no_grad():
            torch.testing.assert_close(
                tree_leaves(program(**kwargs)), tree_leaves(reference(**kwargs))
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "inputs"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None, "input_ids attention_mask token_type_ids"),
        ("google-bert/bert-base-uncased", None, "input_ids attention_mask token_type_ids"),
        ("google/vit-base-patch16-224", None, "pixel_values"),
        ("openai/whisper-tiny", "encoder", "input_features"),
        ("openai/whisper-tiny", None, "input_features decoder_input_ids use_cache"),
        ("google/flan-t5-small", None, "input_ids attention_mask decoder_input_ids use_cache"),
    ],
)
def test_real_models_are_as_transformers_loads_them(name, part, inputs):
    assert is_torch_module(name)
    loaded = load_hub_module(name, part)
    assert set(inputs.split()) <= loaded.kwargs.keys() <= {*inputs.split(), "use_cache"}
    kind = getattr(transformers, loaded.module.config.architectures[0])
    theirs = kind.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    theirs = theirs.get_encoder() if part else theirs
    torch.testing.assert_close(loaded.module.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_what_is_not_a_torch_module(bert, one_block, tmp_path):
    (tmp_path / "config.json").write_text("{")
    nameless = edited_copy(bert, tmp_path / "nameless", {"model_type": None})
    others = (one_block, stl.load(one_block), tmp_path, nameless, tmp_path / "absent", "", None)
    assert not any(map(is_torch_module, (*others, bert / "model.safetensors")))


def test_the_example_is_small_padded_and_repeatable(bert):
    first, second = load_hub_module(bert), load_hub_module(bert)
    torch.testing.assert_close(first.kwargs, second.kwargs)
    assert first.kwargs["attention_mask"].sum(1).tolist() == [24, 18]
    assert first.kwargs["token_type_ids"].unique().tolist() == [0, 1]
    assert (first.module.training, first.module.config._attn_implementation) == (False, "sdpa")


def test_the_longest_text(tmp_path):
    write("roberta", tmp_path)
    loaded = load_hub_module(tmp_path)
    assert loaded.dynamic_shapes["input_ids"][1].max == 38
    assert "token_type_ids" not in loaded.kwargs
    short = load_hub_module(tmp_path, max_seq_len=9)
    assert short.dynamic_shapes["input_ids"][1].max == short.kwargs["input_ids"].shape[1] == 9
    with pytest.raises(stl.InputError, match="past the model's context of 38"):
        load_hub_module(tmp_path, max_seq_len=39)


def test_submodules(bert, tmp_path):
    write("whisper", tmp_path)
    assert type(load_hub_module(tmp_path, "model.encoder").module).__name__ == "WhisperEncoder"
    with pytest.raises(stl.InputError, match=r"choose from encoder, model, model\.encoder"):
        load_hub_module(tmp_path, "encodr")
    with pytest.raises(stl.InputError, match=r"hidden_states.*stl\.build_module"):
        load_hub_module(bert, "bert.encoder")


def test_a_checkpoints_own_code_is_never_run(bert, tmp_path, caplog):
    def with_code(name, **config):
        folder = edited_copy(bert, tmp_path / name, {"auto_map": OWN_CODE, **config})
        (folder / "custom_generate").mkdir()
        for file in ("own.py", "custom_generate/generate.py"):
            (folder / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
        return folder

    assert type(load_hub_module(with_code("known")).module).__module__.startswith("transformers.")
    assert "is not run" in caplog.text
    for folder in (with_code("type", model_type="own"), with_code("class", architectures=["Own"])):
        assert is_torch_module(folder)
        with pytest.raises(stl.InputError, match="needs its own code"):
            load_hub_module(folder)
    assert not (tmp_path / "ran").exists()


def test_a_config_chooses_no_kernels(tmp_path):
    write("clip", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for part in (config, config["text_config"]):
        for key in ("attn_implementation", "_attn_implementation", "_attn_implementation_internal"):
            part[key] = "eager"
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load_hub_module(tmp_path)
    assert loaded.module.text_model.config._attn_implementation == "sdpa"
    assert {"input_ids", "pixel_values"} <= loaded.kwargs.keys()


def test_a_pickle_may_hold_only_tensors(bert, tmp_path):
    class Acts:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(bert / "config.json", tmp_path)
    state = safetensors.torch.load_file(bert / "model.safetensors")
    torch.save({key: value.half() for key, value in state.items()}, tmp_path / "pytorch_model.bin")
    assert load_hub_module(tmp_path).module.dtype == torch.float32
    torch.save(state | {"more": Acts()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(stl.InputError, match="could run code"):
        load_hub_module(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (None, lambda state: state.pop("classifier.bias"), r"classifier\.bias is missing"),
        ({"vocab_size": 98}, None, r"word_embeddings\.weight has the shape \[99, 16\], not \[98"),
        ({"quantization_config": {"quant_method": "fp8"}}, None, "has a quantization_config"),
        ({"model_type": "nonesuch"}, None, "does not know it, and our own decoders are .*llama"),
        ({"hidden_size": "wide"}, None, "transformers cannot use the config"),
        ({"num_attention_heads": 5}, None, "transformers cannot"),
    ],
)
def test_a_bad_checkpoint_is_refused(bert, tmp_path, config, tensors, message):
    with pytest.raises(stl.InputError, match=message):
        load_hub_module(edited_copy(bert, tmp_path / "m", config, tensors))


def test_an_adapter_must_name_its_base(bert, tmp_path):
    shutil.copy(bert / "config.json", tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(stl.InputError, match="has no base_model_name_or_path"):
        load_hub_module(tmp_path)


def test_only_our_notices_are_shown(bert, tmp_path, caplog, capfd, monkeypatch):
    monkeypatch.setattr(transformers.logging, "_tqdm_active", True)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    level = transformers.logging.get_verbosity()
    folder = edited_copy(bert, tmp_path / "m", {"architectures": ["pipeline"]})
    assert type(load_hub_module(folder).module) is transformers.BertModel
    assert "does not use these weights of m: classifier.bias" in caplog.text
    assert {record.name for record in caplog.records} == {"sharktank_like"}
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == level


def test_without_transformers_the_error_names_the_extra(bert, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert is_torch_module(bert)
    with pytest.raises(stl.InputError, match=r'our decoders.*llama.*install "\.\[transformers\]"'):
        load_hub_module(bert)


def test_only_what_is_needed_is_downloaded(tmp_path, monkeypatch):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    write("bert", tmp_path / "whole").save_pretrained(remote, max_shard_size="8KB")
    needed = {path.name for path in remote.iterdir()}
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "own.py"):
        (remote / name).touch()
    cache.mkdir()

    def snapshot(name, allow_patterns):
        for path in (path for pattern in allow_patterns for path in remote.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file: shutil.copy(remote / file, cache)
    )
    assert is_torch_module("someone/tiny")
    assert [path.name for path in cache.iterdir()] == ["config.json"]
    assert load_hub_module("someone/tiny").name == "someone/tiny"
    assert {path.name for path in cache.iterdir()} == needed
