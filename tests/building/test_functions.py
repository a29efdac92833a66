"""Each command's Python function does what the command does."""

import json
import pkgutil
import shutil
import subprocess
import sys
from dataclasses import asdict

import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from tests.helpers.common import TEXT, edited_copy

WITHOUT_TORCH = """
import sys, sharktank_like as stl
assert stl.validate_bundle(sys.argv[1], self_check=True, threads=1).passed
assert stl.perplexity(sys.argv[1], "It was the best", threads=1).perplexity > 1
assert stl.benchmark(sys.argv[1], new_tokens=2, repeats=1, threads=1).new_tokens == 2
assert "kernels" in str(stl.inspect(sys.argv[1]))
assert stl.compile_bundle and "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def validated(fp8_bundle, tmp_path_factory):
    folder = shutil.copytree(fp8_bundle, tmp_path_factory.mktemp("validated") / "bundle")
    assert stl.validate_bundle(folder, prompt=[5, 6, 7], threads=1).passed
    return folder


def readme(folder):
    return (folder / "README.md").read_text()


def test_no_name_hides_a_subpackage():
    modules = {module.name for module in pkgutil.iter_modules(stl.__path__)}
    assert "export" in modules
    assert modules & set(stl.__all__) == {"ops"}


def test_export_and_compile(one_block, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HOME", str(tmp_path))
    exported = stl.export_bundle(one_block, "~/out", skip_prefill=True, output_config="~/c.json")
    folder = tmp_path / "out"
    assert Bundle(folder).manifest.origin.quantization.scheme == "none"
    assert (tmp_path / "c.json").read_text() == (folder / "config.json").read_text()
    assert command("export", one_block, "-o", folder, "--skip-prefill").out == f"{exported}\n"
    assert "neither compiled nor validated" in readme(folder)
    assert stl.compile_bundle(exported) == [folder / "model.vmfb"]
    assert "It is not validated yet" in readme(folder)


def test_a_copy_may_not_replace_an_input(one_block, tmp_path):
    source = shutil.copytree(one_block, tmp_path / "source")
    with pytest.raises(stl.InputError, match="would overwrite the input"):
        stl.export_bundle(source, tmp_path / "out", output_config=source / "config.json")


def test_validation_is_noted_and_then_needs_no_torch(validated):
    assert "--self-check" in readme(validated)
    run = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, validated], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()


def test_without_its_source_a_bundle_checks_itself(validated, llama, tmp_path, caplog):
    manifest = shutil.copytree(validated, tmp_path / "moved") / "manifest.json"
    manifest.write_text(manifest.read_text().replace(str(llama), str(tmp_path / "gone")))
    assert stl.validate_bundle(manifest.parent).passed
    assert "the bundle checks itself" in caplog.text
    with pytest.raises(stl.InputError, match="source is not at hand"):
        stl.validate_bundle(manifest.parent, prompt="It")


def test_another_references_failure_raises_and_is_not_noted(validated, llama, tmp_path):
    other = edited_copy(llama, tmp_path / "m", tensors=lambda s: s["model.norm.weight"].mul_(2))
    before = readme(validated)
    with pytest.raises(stl.ValidationError) as caught:
        stl.validate_bundle(validated, dataset=stl.load(other), prompt=[5, 6, 7], threads=1)
    assert not caught.value.report.passed
    assert readme(validated) == before


def test_perplexity_takes_a_file_or_a_text(fp8_bundle, llama, tmp_path, command):
    path, text = tmp_path / "my text", TEXT * 9
    path.write_text(text, encoding="utf-16")
    flags = ("--text", path, "--baseline", llama, "--window=20", "--windows=2", "--json")
    expected = json.loads(command("perplexity", fp8_bundle, *flags).out)
    for given in (path, str(path), text):
        result = stl.perplexity(fp8_bundle, given, baseline=stl.load(llama), window=20, windows=2)
        assert asdict(result) == expected
    with pytest.raises(stl.InputError, match=r"absent\.txt is missing"):
        stl.perplexity(fp8_bundle, "absent.txt")


def test_inspect_prints_as_the_command_does(fp8_bundle, llama, command):
    for path, source in ((fp8_bundle, fp8_bundle), (llama, stl.load(llama))):
        inspection = stl.inspect(source)
        assert command("inspect", path).out == f"{inspection}\n"
        assert json.loads(command("inspect", path, "--json").out) == inspection.to_json()


def test_bad_arguments_are_refused(fp8_bundle, llama, tmp_path):
    exporting = {"source": llama, "output": tmp_path / "out"}
    scoring, bundle = {"model": fp8_bundle, "text": TEXT}, {"bundle": fp8_bundle}
    for function, good, names in (
        (stl.export_bundle, exporting, "shapes_only scheme top_k output_mlir unknown"),
        (stl.compile_bundle, bundle, "compiler_flags"),
        (stl.validate_bundle, bundle, "dataset prompt self_check device threads"),
        (stl.perplexity, scoring, "baseline window windows device threads"),
        (stl.benchmark, bundle, "prompt_tokens new_tokens batch_size repeats threads unknown"),
        (stl.inspect, {"source": llama}, ""),
    ):
        for name in [*good, *names.split()]:
            for junk in (1.5, object(), [None]):
                with pytest.raises(stl.InputError):
                    function(**{**good, name: junk})
    assert not any(tmp_path.iterdir())
    with pytest.raises(stl.InputError, match="--windows takes positive"):
        stl.perplexity(**scoring, windows=0)
    with pytest.raises(stl.InputError, match="--repeats takes positive"):
        stl.benchmark(fp8_bundle, repeats=0)
    with pytest.raises(stl.InputError, match="give no reference or prompt"):
        stl.validate_bundle(fp8_bundle, self_check=True, prompt="It")
