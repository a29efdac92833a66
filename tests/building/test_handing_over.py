"""A report says what is true, and somebody else can run and check the bundle."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import sharktank_like as stl
from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import runtime_tool
from sharktank_like.support import reporting
from sharktank_like.validation import bundles
from sharktank_like.validation.divergence import divergences
from sharktank_like.validation.report import AGAINST_EAGER
from sharktank_like.validation.self_check import Prediction
from tests.helpers.common import FIXTURES, edited_copy, exported, validate


@pytest.fixture(scope="module")
def received(llama, tmp_path_factory):
    """A bundle that was built elsewhere, from a source that is gone."""
    folder = tmp_path_factory.mktemp("elsewhere")
    source = edited_copy(llama, folder / "tiny-llama")
    stl.build(source, folder / "built")
    shutil.rmtree(source)
    return (folder / "built").rename(folder / "received")


def against_eager(report):
    return [check for check in report.checks if check.result == AGAINST_EAGER]


def commands_in(folder, program):
    lines = (folder / "README.md").read_text().splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"    {program} ")]


def test_divergence_is_torchs():
    expected, got = torch.randn(2, 5, 99, generator=torch.Generator().manual_seed(0)).double()
    theirs = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (expected, got))
    )
    assert divergences(expected.numpy(), got.numpy()) == pytest.approx(theirs.numpy())
    kept, top = Prediction.of(expected[0].numpy()), got[0].topk(40)
    assert 0.5 * theirs[0] < kept.divergence(got[0].numpy(), None) <= theirs[0]
    assert 0 < kept.divergence(top.values.numpy(), top.indices.numpy()) <= theirs[0]
    assert kept.divergence(expected[0].numpy(), None) < 1e-12
    assert kept.divergence(np.full(99, np.nan), None) == np.inf


def test_the_report_leads_with_tight_checks_and_is_not_marginal(fp8_bundle):
    report = validate(fp8_bundle)
    assert all(c.conclusive and c.error < c.tolerance / 3 for c in against_eager(report))
    table, words = str(report).split("\n\n")
    assert {line.split()[-2] for line in table.splitlines()[1:]} == {"1.0e-04"}
    assert re.search(r"each step agrees with eager torch to 1 part in [\d,]{6,}\.", words)
    assert words.endswith("Passed: the compiled module computes what eager torch does.")


@pytest.mark.parametrize("fault", [torch.zeros_like, lambda x: x.roll(1, -1), lambda x: x * 2])
def test_wrong_predictions_fail_that_check(fp8_bundle, fault, monkeypatch):
    def faulty(outcomes, eager, real=bundles.EndToEnd):
        return real([replace(o, shipped=[fault(o.shipped[0])]) for o in outcomes], eager)

    monkeypatch.setattr(bundles, "EndToEnd", faulty)
    report = validate(fp8_bundle)
    assert report.failures == against_eager(report)
    assert "differ by more than rounding explains" in str(report)


def test_a_model_that_is_all_noise_is_inconclusive(fp8_bundle, monkeypatch):
    def noisy(outcomes, eager, real=bundles.EndToEnd):
        return real(outcomes, replace(eager, unrounded=[x.flip(-1) for x in eager.unrounded]))

    monkeypatch.setattr(bundles, "EndToEnd", noisy)
    report = validate(fp8_bundle)
    assert not any(check.conclusive for check in against_eager(report))
    assert report.passed
    assert "inconclusive" in str(report)


def test_inspect_names_the_model_and_its_scheme(llama, tmp_path, command):
    source = edited_copy(llama, tmp_path / "tiny-llama")
    quantized = command("quantize", source, "-o", tmp_path / "q.irpa", "--exclude=blk.0")
    assert f"Next: sharktank-like build {tmp_path}/q.irpa" in quantized.err
    exported = command("export", tmp_path / "q.irpa", "-o", tmp_path / "b")
    assert f"Next: sharktank-like compile {tmp_path}/b" in exported.err
    for model in ("q.irpa", "b"):
        shown = command("inspect", tmp_path / model).out
        assert "model       tiny-llama\n" in shown
        assert "scheme      fp8\n" in shown
    assert "14 layers of float8_e4m3fn, scaled per channel; inputs to float8_e4m3fn" in shown
    assert "8 layers of float16" in shown


def test_a_source_that_came_quantized_is_not_called_unquantized(tmp_path, command):
    exported(FIXTURES / "gptq_4", tmp_path)
    assert "scheme      as in the source" in command("inspect", tmp_path).out


def test_the_readmes_commands_work(received, monkeypatch, command):
    monkeypatch.chdir(received)
    text = (received / "README.md").read_text()
    assert text.startswith("# `tiny-llama`")
    assert "Passed: the compiled module computes what eager torch does." in text
    check, generate = commands_in(received, "sharktank-like")
    assert "on this device it predicts what eager torch did" in command(*check).out
    assert command(*generate).status == 0


@pytest.mark.parametrize("name", ["fp8_bundle", "sharded_bundle"])
def test_its_line_for_iree_gives_the_logits(name, request, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(name), tmp_path / "b")
    write_readme(Bundle(folder))
    *earlier, last = commands_in(folder, "iree-run-module")
    for arguments in (*earlier, [*last, "--output=@logits.npy"]):
        subprocess.run([runtime_tool("iree-run-module"), *arguments], cwd=folder, check=True)
    expected = stl.LLM(folder).logits([0])[0].numpy()
    assert np.load(folder / "logits.npy")[0, 0] == pytest.approx(expected, abs=1e-4)


def test_the_self_check_needs_no_torch(received):
    code = "from sharktank_like.tools.cli import *; print(main(), 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "validate", received, "--self-check"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("0 False\n")


def test_without_its_source_validate_says_so_and_checks_what_it_can(received, command):
    outcome = command("validate", received)
    assert outcome.status == 0
    assert "source is not at hand" in outcome.err
    assert "This is the bundle's self-check" in outcome.out
    assert "Next: sharktank-like generate" in outcome.err
    assert command("validate", received, "--prompt=It").status == 2


def test_the_self_check_fails_on_a_faulty_device(received, monkeypatch, command):
    def zeros_in_decode(self, call, cache, real=CompiledEngine.run):
        scores = real(self, call, cache)
        return scores._replace(logits=scores.logits * (call.kind != "decode"))

    monkeypatch.setattr(CompiledEngine, "run", zeros_in_decode)
    outcome = command("validate", received, "--self-check")
    assert outcome.status == 1
    assert "FAILED: the predictions of decode_bs1" in outcome.out


def test_the_self_check_finds_changed_files(received, fp8_bundle, tmp_path, command):
    folder = shutil.copytree(received, tmp_path / "b")
    record = json.loads((folder / "self_check.json").read_text())
    next(iter(record.values()))["calls"][0]["page_ids"][0][0] = 10**6
    (folder / "self_check.json").write_text(json.dumps(record))
    assert "self_check.json is damaged" in command("validate", folder, "--self-check").err
    with (folder / "parameters.irpa").open("r+b") as file:
        file.seek(-20_000, os.SEEK_END)
        file.write(b"\1\2\3")
    assert "parameters.irpa has changed" in command("validate", folder, "--self-check").err
    assert "never passed validation" in command("validate", fp8_bundle, "--self-check").err


def test_validate_puts_its_result_in_the_readme(fp8_bundle, tmp_path, command):
    folder = shutil.copytree(fp8_bundle, tmp_path / "b")
    assert "Passed" not in (folder / "README.md").read_text()
    assert command("validate", folder).status == 0
    assert "Passed" in (folder / "README.md").read_text()
    bundle = Bundle(folder)
    again = replace(bundle.manifest.compilation, digests={"model.vmfb": "another"})
    bundle.update(replace(bundle.manifest, compilation=again))
    write_readme(bundle)
    assert "compiled again after it was last validated" in (folder / "README.md").read_text()


def test_a_long_step_shows_that_it_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(reporting, "_SECONDS_BETWEEN_SIGNS", 0.01)
    with caplog.at_level(logging.INFO, "sharktank_like"), reporting.timed("Waiting"):
        time.sleep(0.3)
    assert "Waiting: 0 s so far" in caplog.text
