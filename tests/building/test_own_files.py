"""We delete or change only what we wrote."""

import json
import shlex
import shutil
import stat

import pytest
import torch

import sharktank_like as stl
from sharktank_like.building import bundles as building
from sharktank_like.bundle.folder import Bundle
from sharktank_like.validation.report import Check, Report
from tests.helpers.common import exported, reference_model, write_llama

AS_FOLDER = "--format=compressed-tensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def add(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text('{"mine": 1}')
    return dict.fromkeys(names, b'{"mine": 1}')


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """With no tokenizer."""
    return write_llama(tmp_path_factory.mktemp("bare"), num_hidden_layers=1)


@pytest.mark.parametrize("manifest", ['{"name": "mine"}', '{"format_version": 1}', "[", "[]"])
def test_a_folder_that_only_looks_like_a_bundle(one_block, manifest, tmp_path, command):
    add(tmp_path, "model.mlir", "tokenizer.json")
    (tmp_path / "manifest.json").write_text(manifest)
    before = contents(tmp_path)
    for name in ("export", "build"):
        assert "neither a bundle nor an empty" in command(name, one_block, "-o", tmp_path).err
    assert contents(tmp_path) == before


def test_added_files_stay_whatever_their_names(bare, tmp_path):
    folder = exported(bare, tmp_path / "out").folder
    names = ("dataset.irpa", "tokenizer.json", "tokenizer_config.json", "kernels.json")
    more = ("model.vmfb", "model.stage3.mlir", "self_check.json", "README.md", ".notes.partial")
    mine = add(folder, *names, *more)
    folder.chmod(0o700)
    assert exported(bare, folder, "fp8").manifest.scheme == "fp8"
    assert mine.items() <= contents(folder).items()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_our_files_go_when_the_new_bundle_has_none_like_them(one_block, bare, tmp_path):
    folder = exported(stl.load(one_block), tmp_path / "a", tensor_parallelism_size=2).folder
    assert {"dataset.irpa", "tokenizer.json", "parameters.rank1.irpa"} < contents(folder).keys()
    exported(bare, folder)
    assert contents(folder).keys() == contents(exported(bare, tmp_path / "b").folder).keys()


def test_an_added_file_whose_name_is_needed_stops_the_command(one_block, bare, tmp_path, command):
    folder = exported(bare, tmp_path / "out").folder
    add(folder, "dataset.irpa", "tokenizer.json", "model.vmfb")
    before = contents(folder)
    with pytest.raises(stl.InputError, match=r"we did not write .*dataset\.irpa"):
        stl.build(stl.load(bare), folder)
    assert "tokenizer.json, and the new" in command("export", one_block, "-o", folder).err
    assert "we did not write" in command("compile", folder).err
    assert contents(folder) == before


def test_a_readme_that_was_edited_stays(one_block, tmp_path, caplog):
    path = exported(one_block, tmp_path).folder / "README.md"
    path.write_text(edited := "Mine.\n" + path.read_text())
    exported(one_block, tmp_path, "fp8")
    assert path.read_text() == edited
    assert "README.md is not as we wrote it" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export {m} -o {b} --output-config {b}/manifest.json", "the bundle needs the name"),
        ("export {m} -o {t}/new --output-mlir {t}/new/parameters.irpa", "needs the name"),
        ("export {m} -o {t}/new --output-config {b}/config.json", "would break the bundle"),
        ("export {m} -o {t}/new --output-mlir {t}/new", "is a folder"),
        ("export {m} -o {b} --output-mlir {t}/a --output-config {t}/a", "the same file"),
        ("quantize {m} -o {b}/parameters.irpa", "would break the bundle"),
    ],
)
def test_no_other_output_breaks_a_bundle(llama, fp8_bundle, arguments, message, tmp_path, command):
    folder = shutil.copytree(fp8_bundle, tmp_path / "b")
    outcome = command(*arguments.format(m=llama, b=folder, t=tmp_path).split())
    assert (outcome.status, list(tmp_path.iterdir())) == (2, [folder])
    assert message in outcome.err
    assert contents(folder) == contents(fp8_bundle)


def test_copies_may_go_into_the_bundle_under_their_own_or_free_names(bare, tmp_path, command):
    copies = (f"--output-mlir={tmp_path}/model.mlir", f"--output-config={tmp_path}/serve.json")
    for _ in range(2):
        assert command("export", bare, "-o", tmp_path, *copies).status == 0
    assert (tmp_path / "serve.json").read_text() == (tmp_path / "config.json").read_text()


def test_the_config_beside_a_torch_file_is_an_input(bare, tmp_path, command):
    config = shutil.copy(bare / "config.json", tmp_path)
    torch.save(reference_model(bare).state_dict(), tmp_path / "m.pt")
    outcome = command("export", tmp_path / "m.pt", "-o", tmp_path / "b", "--output-config", config)
    assert "would overwrite the input" in outcome.err


def test_advice_to_rebuild_names_a_new_folder(llama, fp8_bundle, tmp_path, command):
    folder = shutil.copytree(fp8_bundle, tmp_path / "gpu")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["target"] = manifest["options"]["target"] = "gfx942"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    add(tmp_path / "gpu-cpu", "mine")
    advice = shlex.split(command("generate", folder, "--tokens=1").err.split("`")[-2])
    assert advice[1:] == ["build", str(llama), "-o", f"{folder}-cpu-2", "--scheme=fp8"]
    manifest["compilation"]["iree_version"] = "3.1.0"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    advice = command("generate", folder, "--tokens=1").err
    assert f"-o {folder}-rebuilt --scheme=fp8 --target=gfx942" in advice


def test_a_failed_build_goes_beside_somebody_elses_folder(bare, tmp_path, monkeypatch):
    failed = Report((Check("head", "output", "score_bs1", 1.0, 0.1),))
    monkeypatch.setattr(building, "compile_step", lambda *_: None)
    monkeypatch.setattr(building, "_validate", lambda *_: failed)
    mine = add(tmp_path / "out.failed", "manifest.json")
    with pytest.raises(stl.ValidationError, match=r"out\.failed-2"):
        stl.build(bare, tmp_path / "out")
    assert contents(tmp_path / "out.failed") == mine
    assert Bundle(tmp_path / "out.failed-2").manifest.scheme == "fp8"


def test_files_added_to_a_compressed_tensors_folder_stay(bare, tmp_path, command):
    assert command("quantize", bare, "-o", tmp_path, AS_FOLDER).status == 0
    mine = add(tmp_path, "model_head.safetensors", "tokenizer.json", "generation_config.json")
    assert command("quantize", bare, "-o", tmp_path, AS_FOLDER, "--scheme=int8").status == 0
    assert mine.items() <= contents(tmp_path).items()


def test_such_a_folder_is_no_longer_ours_once_transformers_has_saved_it(bare, tmp_path, command):
    command("quantize", bare, "-o", tmp_path / "ours", AS_FOLDER)
    reference_model(tmp_path / "ours").config.save_pretrained(tmp_path / "tuned")
    assert "written_by" in (tmp_path / "tuned/config.json").read_text()
    assert "choose another" in command("quantize", bare, "-o", tmp_path / "tuned", AS_FOLDER).err
