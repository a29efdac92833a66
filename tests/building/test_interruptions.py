"""Commands that are killed, run out of disk, or are run a second time."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.support import outputs
from tests.helpers.common import TEXT, edited_copy, exported, write_llama


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def start(*arguments, **options):
    command = [sys.executable, "-m", "sharktank_like", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_build_leaves_the_earlier_bundle(llama, fp8_bundle, tmp_path, number):
    output = shutil.copytree(fp8_bundle, tmp_path / "out")

    def as_in_a_terminal():  # a shell has its background jobs ignore Ctrl-C
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ("build", llama, "-o", output, "--scheme=int8")
    with start(*arguments, preexec_fn=as_in_a_terminal, process_group=0) as process:
        next(line for line in process.stderr if "Compiling" in line)
        os.killpg(process.pid, number)
        assert process.stderr.read() == ""
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert contents(output) == contents(fp8_bundle)
    if number == signal.SIGKILL:
        assert len(list(tmp_path.glob(".out.*.partial"))) == 1
        exported(llama, output)
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quantize", "export", "compile"])
def test_a_failed_write_leaves_the_earlier_output(llama, fp8_bundle, tmp_path, name):
    """A limit on the size of files fails a write as a full disk does."""
    output = shutil.copytree(fp8_bundle, tmp_path / "out")
    arguments = {
        "quantize": (llama, "-o", output / "mine.irpa"),
        "export": (llama, "-o", output),
        "compile": (output,),
    }

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with start(name, *arguments[name], preexec_fn=limit) as process:
        message = process.stderr.read()
    assert process.returncode == 2
    assert "Traceback" not in message
    assert ("iree-compile failed" if name == "compile" else "File too large") in message
    assert contents(output) == contents(fp8_bundle)
    assert list(tmp_path.iterdir()) == [output]


def test_a_folder_is_replaced_where_it_cannot_be_exchanged(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_RENAME_EXCHANGE", -1)
    (exported(llama, tmp_path / "out").folder / "notes").mkdir()
    (tmp_path / "out/notes/mine.txt").write_text("mine")
    assert exported(llama, tmp_path / "out", "fp8").manifest.origin.quantization.scheme == "fp8"
    assert (tmp_path / "out/notes/mine.txt").read_text() == "mine"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_no_part_of_the_input_is_overwritten(llama, tmp_path, command, name):
    source = shutil.copytree(llama, tmp_path / "m")
    assert "would overwrite the input" in command("quantize", source, "-o", source / name).err
    assert contents(source) == contents(llama)


def test_build_skips_the_steps_that_have_not_changed(tmp_path, command):
    source = write_llama(tmp_path / "m", tokenizer=True, num_hidden_layers=1)
    output, text = tmp_path / "out", tmp_path / "text.txt"
    text.write_text(TEXT * 9, encoding="utf-8")
    flags = ("--scheme=gptq", f"--calibration={text}", "--skip-prefill", "--json")

    def skipped(*more, source=source):
        outcome = command("build", source, "-o", output, *flags, *more)
        assert json.loads(outcome.out)["passed"], outcome.err
        return " ".join(
            line.split(":")[0] for line in outcome.err.splitlines() if "skipped" in line
        )

    assert skipped() == ""
    before = contents(output) | {"steps.json": None}
    assert skipped() == "Quantizing Exporting Compiling Validating Measuring quality"
    assert contents(output) | {"steps.json": None} == before
    assert skipped("--prompt=It") == "Quantizing Exporting Compiling"
    assert skipped("--device-block-count=9") == "Quantizing Compiling"
    (output / "parameters.irpa").write_bytes(b"damaged")
    assert "Exporting" not in skipped("--device-block-count=9")
    text.write_text(TEXT[::-1] * 9, encoding="utf-8")
    assert skipped() == "Compiling"
    changed = edited_copy(source, tmp_path / "n", tensors=lambda s: s["lm_head.weight"].mul_(2))
    assert skipped(source=changed) == "Compiling"
    assert (
        skipped("--", "--iree-llvmcpu-loop-unrolling=false", source=changed)
        == "Quantizing Exporting"
    )


def test_a_foreign_or_damaged_file_in_a_bundle_is_refused(llama, fp8_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(fp8_bundle, tmp_path / "out"))
    other = edited_copy(llama, tmp_path / "m", tensors=lambda s: s["lm_head.weight"].mul_(2))
    shutil.copy(
        exported(other, tmp_path / "other", "fp8").folder / "parameters.irpa", bundle.folder
    )
    with pytest.raises(stl.InputError, match=r"(?s)run `sharktank-like build .*other weights"):
        stl.LLM(bundle.folder)
    module = bytearray((bundle.folder / "model.vmfb").read_bytes())
    module[len(module) // 2] ^= 0xFF
    (bundle.folder / "model.vmfb").write_bytes(module)
    with pytest.raises(stl.InputError, match=r"model\.vmfb is damaged.*sharktank-like compile"):
        stl.LLM(bundle.folder)
