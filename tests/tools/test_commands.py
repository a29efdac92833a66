import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.tools.cli import COMMANDS
from tests.helpers.common import ROOT, TEXT, edited_copy, reference_logits, write_llama


def imported_modules(*arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *map(str, arguments)],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-2000:]
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


@pytest.mark.parametrize("module", COMMANDS.values())
def test_help_answers_without_torch(module):
    assert "torch" not in imported_modules("-m", f"tools.{module}", "--help")


def test_a_bundle_runs_on_numpy_and_irees_runtime(fp8_bundle):
    modules = imported_modules("-m", "sharktank_like", "generate", fp8_bundle, "--tokens", "5,6")
    assert "iree.runtime" in modules
    assert not modules & {"torch", "iree.compiler", "tokenizers", "rich", "jinja2", "gguf"}


def test_compiling_for_less_than_the_kernels_need_names_the_remedy(llama, tmp_path, command):
    flags = ("--shapes-only", "--scheme=fp8", "--skip-prefill", "--target=cpu:znver4")
    assert command("export", llama, "-o", tmp_path / "out", *flags).status == 0
    failed = command("compile", tmp_path / "out", "--", "--iree-llvmcpu-target-cpu=x86-64-v3")
    assert failed.status == 2
    assert "export again with --target cpu:x86-64-v3" in failed.err


def test_the_steps_one_by_one(llama, tmp_path, command):
    dataset, bundle, dumps = tmp_path / "fp8.irpa", tmp_path / "out", tmp_path / "dumps"
    assert (
        command("quantize", llama, "-o", dataset, "--exclude", "ffn_down", "--quantize-head").status
        == 0
    )
    assert "0-2 (3 alike)" in command("inspect", dataset).out
    assert command("export", dataset, "-o", bundle, "--target=cpu:x86-64-v2").status == 0
    assert "sharktank-like compile" in command("validate", bundle).err
    flags = [
        f"--iree-hal-dump-executable-sources-to={dumps}",
        "--iree-llvmcpu-target-cpu=x86-64-v3",
    ]
    assert command("compile", bundle, "--", *flags).status == 0
    assert any(dumps.iterdir())
    assert "avx2" in Bundle(bundle).manifest.compilation.features
    assert "avx512f" not in Bundle(bundle).manifest.compilation.features
    assert command("validate", bundle, "--prompt", TEXT, "--threads", 1).status == 0
    assert "vector_decode" in command("inspect", bundle).out

    module = (bundle / "model.vmfb").read_bytes()
    failed = command("compile", bundle, "--", "--no-such-flag")
    assert failed.status == 2
    assert "no-such-flag" in Path(failed.err.split()[-1]).read_text()
    assert (bundle / "model.vmfb").read_bytes() == module


def test_build_needs_no_tokenizer(tmp_path, command, monkeypatch):
    monkeypatch.delattr("sharktank_like.building.quality.write_samples")  # too slow at real sizes
    source = write_llama(tmp_path / "m", num_hidden_layers=1)
    built = command("build", source, "-o", tmp_path / "out", "--json")
    record = json.loads(built.out)
    assert (built.status, record["passed"]) == (0, True)
    assert record["sample"]["completion"] == stl.LLM(tmp_path / "out").generate(
        [0], max_new_tokens=32
    )
    writing = {"max_new_tokens": 127, "temperature": 1.0, "seed": 2, "ignore_eos": True}
    sample = [0, *stl.LLM(tmp_path / "out").generate([0], **writing)]
    exact = reference_logits(source, sample).log_softmax(-1)
    got = stl.LLM(tmp_path / "out").logits(sample).log_softmax(-1)
    kl = float((exact.exp() * (exact - got)).sum(-1).mean())
    assert record["quality"]["kl_divergence"] == pytest.approx(kl, rel=1e-2)
    assert "Compiling" in built.err
    assert "has no tokenizer" in command("generate", tmp_path / "out", "--prompt", "Hi").err


def test_export_takes_sharktanks_flags(llama, tmp_path, command):
    stl.load(llama).save(tmp_path / "m.irpa")
    outcome = command(
        "export",
        *(f"--irpa-file={tmp_path}/m.irpa", f"--output-mlir={tmp_path}/m.mlir"),
        *(f"--output-config={tmp_path}/m.json", "--bs-prefill=4,1", "--bs-decode=8", "--top-k=2"),
        *("--block-seq-stride=16", "--device-block-count=99", "--no-skip-decode"),
    )
    assert outcome.status == 0
    assert "m.bundle/parameters.irpa" in outcome.err
    config = json.loads((tmp_path / "m.json").read_text())
    assert (config["prefill_batch_sizes"], config["decode_batch_sizes"], config["top_k"]) == (
        [1, 4],
        [8],
        2,
    )
    assert config["paged_kv_cache"]["device_block_count"] == 99
    assert "@decode_bs8" in (tmp_path / "m.mlir").read_text()


def test_generate(float_bundle, llama, tmp_path, command):
    llm = stl.LLM(llama)
    (tmp_path / "prompt.txt").write_text("déjà", encoding="utf-8-sig")
    assert command("generate", float_bundle, "--prompt", "It").out == llm.generate("It") + "\n"
    chat = command("generate", float_bundle, "--prompt", "It", "--chat").out
    assert chat == llm.generate("<s>user: It</s><s>assistant:") + "\n"
    prompts = ["--prompt", "It", "--prompt-file", tmp_path / "prompt.txt", "--tokens", "4,5"]
    batch = command("generate", llama, *prompts, "--json", "--temperature", 0.7, "--seed", 3)
    assert json.loads(batch.out)["completions"] == llm.generate(
        ["It", "déjà", [4, 5]], temperature=0.7, seed=3
    )


def test_perplexity_matches_torch(fp8_bundle, llama, tmp_path, command):
    (tmp_path / "text.txt").write_text(TEXT * 4, encoding="utf-16")
    options = ["--text", tmp_path / "text.txt", "--window", 40, "--windows", 2, "--json"]
    record = json.loads(command("perplexity", fp8_bundle, "--baseline", llama, *options).out)

    windows = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(llama).encode(TEXT * 4)[:80]
    ).view(2, 40)
    baseline = torch.stack(
        [reference_logits(llama, window) for window in windows.tolist()]
    ).log_softmax(-1)
    ours = torch.stack([stl.LLM(fp8_bundle).logits(window) for window in windows]).log_softmax(-1)

    def perplexity(logs):
        return torch.nn.functional.nll_loss(
            logs[:, :-1].flatten(0, 1), windows[:, 1:].flatten()
        ).exp()

    divergence = torch.nn.functional.kl_div(ours, baseline, reduction="sum", log_target=True) / 80
    assert record["perplexity"] == pytest.approx(perplexity(ours).item(), rel=1e-4)
    assert record["baseline_perplexity"] == pytest.approx(perplexity(baseline).item(), rel=1e-4)
    assert record["kl_divergence"] == pytest.approx(divergence.item(), rel=1e-2)
    assert record["top1_agreement"] == pytest.approx(
        (ours.argmax(-1) == baseline.argmax(-1)).float().mean().item()
    )


def test_benchmark_reports_both_phases(float_bundle, command):
    record = json.loads(
        command("benchmark", float_bundle, "--batch-size", 4, "--repeats", 1, "--json").out
    )
    assert (record["prompt_tokens"], record["new_tokens"], record["batch_size"]) == (80, 64, 4)
    assert min(record.values()) > 0


def test_an_earlier_bundle_survives_a_failure_and_the_users_files_a_success(
    llama, tmp_path, command
):
    output = tmp_path / "out"
    assert command("export", llama, "-o", output).status == 0
    (output / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in output.iterdir()}
    bad = edited_copy(
        llama, tmp_path / "bad", tensors=lambda s: s["lm_head.weight"].fill_(torch.nan)
    )
    assert command("build", bad, "-o", output).status == 2
    assert "past the context" in command("build", llama, "-o", output, "--prompt", "x " * 200).err
    assert {path.name: path.read_bytes() for path in output.iterdir()} == before
    assert command("export", llama, "-o", output, "--scheme", "fp8").status == 0
    assert (output / "notes.txt").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export {llama} -o {llama}", "would overwrite the input"),
        ("export {llama} -o {tmp}", "neither a bundle nor an empty folder"),
        ("export {llama}", "-o DIR"),
        ("export {llama} -o {tmp}/o --target tpu", "unknown target 'tpu'"),
        ("export {llama} -o {tmp}/o --target cpu:nonesuch", "unknown target"),
        ("export {llama} -o {tmp}/o --max-seq-len 161", "past the model's context of 160"),
        ("export {llama} -o {tmp}/o --kv-cache-dtype float8_e4m3fn", "decided by the dataset"),
        ("export {llama} -o {tmp}/o --bs-decode 0", "--bs-decode takes positive"),
        ("export {llama} -o {tmp}/o --top-k 999", "--top-k 999"),
        ("export {llama} -o {tmp}/o --skip-prefill --skip-decode", "nothing to export"),
        ("quantize {tmp}/absent.gguf -o {tmp}/o.irpa", "absent.gguf is missing"),
        ("quantize {tmp}/file -o {tmp}/o.irpa", "neither a GGUF file nor"),
        ("quantize {bundle} -o {tmp}/o.irpa", "is a bundle"),
        ("quantize {llama} -o {tmp}", "is a folder"),
        ("validate {llama}", "is not a bundle"),
        ("generate {bundle}", "give a prompt"),
        ("generate {bundle} --prompt It --device abacus", "unknown device 'abacus'"),
        ("perplexity {bundle} --text {tmp}/file --window 999", "--window is from 2 to"),
        ("benchmark {bundle} --batch-size 2", "--bs-decode 2"),
    ],
)
def test_bad_input_gets_status_2_and_a_reason(
    llama, fp8_bundle, tmp_path, command, arguments, message
):
    (tmp_path / "file").write_text("mine")
    outcome = command(*arguments.format(llama=llama, bundle=fp8_bundle, tmp=tmp_path).split())
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
