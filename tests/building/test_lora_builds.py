"""`--lora` on the commands, and what a bundle records of it."""

import json
import shlex
import shutil

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.validation.reference import find_reference
from tests.helpers import hub_models
from tests.helpers.adapters import edited_adapter, logits_of, write_adapter
from tests.helpers.common import TEXT, error, random_tokens, reference_model

TOKENS = random_tokens(12)


@pytest.fixture(scope="module")
def tuned(one_block, tmp_path_factory):
    """The adapter's folder, and PEFT's model."""
    folder = tmp_path_factory.mktemp("tuned")
    return folder, write_adapter(reference_model(one_block), folder, one_block)


def test_the_origin_records_the_adapter(one_block, tuned, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    adapter = edited_adapter(tuned[0], tmp_path / "a")
    assert command("export", "a", "-o", "first").status == 0
    bundle = Bundle("first")
    origin = bundle.manifest.origin
    assert (origin.source, origin.lora) == (str(one_block), (str(adapter),))
    assert f"adapter     {adapter}" in command("inspect", "first").out
    assert f"--lora={adapter}" in shlex.split(bundle.rebuild_command())
    assert find_reference(bundle, None).to_dataset().fingerprint() == origin.fingerprint
    assert origin.fingerprint != stl.load(one_block).fingerprint()

    shutil.move(adapter, "moved")
    with pytest.raises(stl.InputError, match="source is not at hand"):
        find_reference(bundle, None)
    assert find_reference(bundle, None, ["moved"]).to_dataset().fingerprint() == origin.fingerprint
    edited_adapter(tuned[0], adapter, {"lora_alpha": 6})
    with pytest.raises(stl.InputError, match=f"with {adapter} has changed"):
        find_reference(bundle, None)
    for words in (["inspect", "first"], ["generate", "first", "--tokens", "1"]):
        assert "is a bundle, whose weights are fixed" in command(*words, "--lora", "moved").err


def test_the_commands_that_run_eager(one_block, tuned, tmp_path, command):
    flag, merged, text = ("--lora", tuned[0]), tmp_path / "merged.irpa", tmp_path / "text"
    assert command("quantize", one_block, *flag, "--scheme", "none", "-o", merged).status == 0
    assert stl.load(merged).fingerprint() == stl.load(one_block, lora=tuned[0]).fingerprint()
    assert (
        stl.quantize(one_block, lora=tuned[0]).fingerprint() == stl.quantize(merged).fingerprint()
    )
    assert f"{one_block.name} + {tuned[0].name}" in command("inspect", one_block, *flag).out
    text.write_text(TEXT, encoding="utf-8")
    for name, *words in (
        ("generate", "--tokens", "5,6,7", "--max-new-tokens", "6"),
        ("perplexity", "--text", text, "--baseline", one_block),
    ):
        got, expected, plain = (
            command(name, *source, *words).out
            for source in ((one_block, *flag), (merged,), (one_block,))
        )
        assert got == expected != plain


def test_an_adapter_is_not_overwritten(one_block, tuned, command):
    for name, output in (("quantize", tuned[0] / "adapter_model.safetensors"), ("build", tuned[0])):
        outcome = command(name, one_block, "--lora", tuned[0], "-o", output)
        assert "would overwrite the input" in outcome.err
    assert "would overwrite the input" in command("export", tuned[0], "-o", one_block).err


@pytest.mark.slow
def test_shapes_only_follow_the_adapter(one_block, tmp_path):
    model = reference_model(one_block)
    model.resize_token_embeddings(310, mean_resizing=False)
    write_adapter(model, tmp_path / "a", one_block)
    stl.export_bundle(tmp_path / "a", tmp_path / "b", shapes_only=True)
    assert "x310xf32" in (tmp_path / "b/model.mlir").read_text()


@pytest.mark.slow
def test_a_build_follows_its_adapter(llama, tmp_path, command):
    adapter, out = tmp_path / "a", tmp_path / "out"
    adapted = write_adapter(reference_model(llama), adapter, llama)
    base = tmp_path / "base.irpa"
    stl.load(llama).transform(lambda leaf: leaf.dequantize()).save(base)
    words = (
        "build",
        base,
        "--lora",
        adapter,
        "-o",
        out,
        "--scheme=none",
        "--kv-cache-dtype=float32",
    )
    assert command(*words).status == 0
    assert error(stl.LLM(out).logits(TOKENS), logits_of(adapted, TOKENS)) < 1e-4
    assert "each step agrees" in command("validate", out).out
    assert command("validate", out, "--dataset", base, "--lora", adapter).status == 0
    unmerged = command("validate", out, "--dataset", base)
    assert unmerged.status == 1 and "add --lora" in unmerged.err

    rebuild = shlex.split(Bundle(out).rebuild_command())[1:]
    assert command(*rebuild).status == 0
    assert Bundle(f"{out}-rebuilt").manifest.origin == Bundle(out).manifest.origin

    assert "Exporting: skipped" in command(*words).err
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    assert "Exporting: skipped" not in command(*words).err
    assert error(stl.LLM(out).logits(TOKENS), stl.LLM(base).logits(TOKENS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_partly_decoded_base_builds(scheme, one_block, tmp_path):
    write_adapter(reference_model(one_block), tmp_path / "a", target_modules=["q_proj", "up_proj"])
    stl.quantize(one_block, scheme).save(tmp_path / "base.irpa")
    assert stl.build(tmp_path / "base.irpa", tmp_path / "out", lora=tmp_path / "a").passed


@pytest.mark.slow
def test_a_calibrated_bundle_keeps_the_merged_dataset(one_block, tuned, tmp_path):
    adapter = edited_adapter(tuned[0], tmp_path / "a")
    (tmp_path / "text").write_text(TEXT * 4, encoding="utf-8")
    stl.build(adapter, tmp_path / "out", scheme="fp8-static", calibration=tmp_path / "text")
    shutil.rmtree(adapter)
    assert "--lora" not in Bundle(tmp_path / "out").rebuild_command()
    assert "each step agrees" in str(stl.validate_bundle(tmp_path / "out"))


@pytest.mark.slow
def test_a_torch_module_builds_from_its_adapter(tmp_path, command):
    base, adapter, out = tmp_path / "base", tmp_path / "a", tmp_path / "out"
    model = hub_models.write("bert", base)
    adapted = write_adapter(model, adapter, base, task_type="SEQ_CLS")
    assert stl.build(adapter, out, scheme="none").passed
    ids = torch.tensor([TOKENS])
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    assert error(stl.CompiledModule(out)(**inputs)["logits"], adapted(**inputs).logits) < 1e-4
    assert f"--lora={adapter}" in Bundle(out).rebuild_command()
    assert "each step agrees" in command("validate", out).out
    other = edited_adapter(adapter, tmp_path / "b", {"lora_alpha": 1})
    assert "has changed" in command("validate", out, "--lora", other).err
