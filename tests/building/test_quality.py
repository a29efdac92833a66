import json

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from tests.helpers import families
from tests.helpers.common import TEXT, reference_logits

SMALL = ("--scheme=int3", "--bs-decode=1")


def test_build_reports_what_quantizing_cost_and_the_gate_holds(llama, command, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT)
    out, flags = tmp_path / "out", (*SMALL, "--quality-text", text)
    quality = json.loads(command("build", llama, "-o", out, *flags, "--json").out)["quality"]
    llm = stl.LLM(out)
    tokens = llm.tokenizer.encode(TEXT, special_tokens=False)[: 8 * 160]
    windows = [tokens[start : start + 160] for start in range(0, len(tokens), 160)]
    exact = torch.cat([reference_logits(llama, w) for w in windows]).log_softmax(-1)
    got = torch.cat([llm.logits(w) for w in windows]).log_softmax(-1)
    each = (exact.exp() * (exact - got)).sum(-1)
    assert quality["kl_divergence"] == pytest.approx(float(each.mean()), rel=1e-3)
    assert quality["top1_agreement"] == pytest.approx(
        float((exact.argmax(-1) == got.argmax(-1)).float().mean())
    )

    earlier, kl = Bundle(out).manifest, quality["kl_divergence"]
    failed = command("build", llama, "-o", out, *flags, f"--max-kl={0.9 * kl}")
    assert (failed.status, "is past --max-kl" in failed.out) == (1, True)
    assert "too far from its source, so the bundle went to" in failed.err
    assert Bundle(out).manifest == Bundle(tmp_path / "out.failed").manifest == earlier
    passed = command("build", llama, "-o", out, *flags, f"--max-kl={1.1 * kl}")
    assert (passed.status, "is within --max-kl" in passed.out) == (0, True)
    assert "Measuring quality: skipped" in passed.err
    usual = command("build", llama, "-o", out, *SMALL).out
    assert usual.count(" ± ") == 2
    assert "is not checked; --max-kl sets a limit" in usual


def test_standard_errors_are_the_spread_between_texts(llama):
    quantized, tokenizer = stl.quantize(llama, "int3"), stl.LLM(llama).tokenizer
    torch.manual_seed(0)
    texts = [tokenizer.decode(torch.randint(3, 300, [300]).tolist()) for _ in range(12)]
    results = [stl.perplexity(quantized, text, baseline=llama, window=32) for text in texts]
    for mean, spread in (("kl_divergence", "kl"), ("top1_agreement", "top1")):
        measured = torch.tensor([getattr(each, mean) for each in results]).std()
        stated = torch.tensor([getattr(each, f"{spread}_standard_error") for each in results])
        assert 0.5 < stated.mean() / measured < 2


def test_perplexity_has_the_gate_too(llama, command, tmp_path):
    stl.quantize(llama, "int4").save(model := tmp_path / "int4.irpa")
    (text := tmp_path / "text.txt").write_text(TEXT)

    def run(*flags):
        return command("perplexity", model, "--text", text, *flags)

    failed = run("--baseline", llama, "--max-kl=1e-6", "--json")
    assert (failed.status, json.loads(failed.out)["max_kl"]) == (1, 1e-6)
    assert run("--baseline", llama, "--max-kl=5").status == 0
    assert "needs a --baseline" in run("--max-kl=5").err
    assert "a finite number from 0 up" in run("--baseline", llama, "--max-kl=-1").err


def test_a_gate_that_cannot_be_applied_is_refused_at_once(llama, tmp_path):
    with pytest.raises(stl.InputError, match="no float model to compare with"):
        stl.build(stl.quantize(llama), tmp_path / "out", max_kl=0.1)
    with pytest.raises(stl.InputError, match="has no tokenizer"):
        stl.build(families.write("gpt2", tmp_path / "hf"), tmp_path / "out", quality_text=__file__)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_mix_of_bits_builds_and_without_its_device_eager_is_measured(llama, tmp_path):
    sizes = {"calibration_samples": 4, "calibration_length": 16, "target_bits": 6}
    report = stl.build(llama, tmp_path / "cpu", exact=True, bs_decode=[1], **sizes)
    assert "--override blk." in str(report)
    assert stl.build(llama, tmp_path / "cpu", exact=True, bs_decode=[1], **sizes) == report
    eager = stl.build(llama, tmp_path / "gpu", target="h100", bs_decode=[1], **sizes).quality
    assert eager.kl_divergence == pytest.approx(report.quality.kl_divergence, rel=0.05)
