import json

import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.validation.reference import find_reference
from tests.helpers.calibrating import SAMPLES, logits, write_samples
from tests.helpers.common import TEXT, error, reference_logits, write_llama
from tests.helpers.quantized import SMALL_LLAMA


def test_the_command_ends_with_a_report(command, llama, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    common = ["quantize", llama, "-o", tmp_path / "out.irpa"]
    flags = ["--scheme", "awq", "--exclude", "attn_v", "--calibration", tmp_path / "text.txt"]
    status, out, _ = command(
        *common, *flags, "--calibration-length", 50, "--calibration-samples", 3
    )
    assert status == 0
    assert "calibrated on 150 tokens" in out
    assert out.count("(plain rounding: ") == 5
    assert "blk.0.attn_output and 6 more: premul_input" in out.partition("Fallbacks:")[2]

    record = json.loads(command(*common, "--scheme", "int4", "--group-size", -1, "--json").out)
    node, worst = next(iter(record["errors"].items()))
    saved, source = stl.load(tmp_path / "out.irpa"), stl.load(llama)
    weights = (d.root_theta.tensor(node, "weight").dequantize() for d in (saved, source))
    assert worst["error"] == pytest.approx(error(*weights), rel=1e-3)
    assert worst["error"] == max(layer["error"] for layer in record["errors"].values())
    assert (record["bytes_before"], record["bytes_after"]) == (source.nbytes, saved.nbytes)


def test_a_bundle_keeps_its_calibrated_dataset(command, llama, tmp_path, caplog):
    samples = write_samples(tmp_path)
    expected = stl.quantize(llama, "gptq", **samples).fingerprint()
    flags = ["--scheme", "gptq", "--calibration", samples["calibration"]]
    assert command("export", llama, "-o", tmp_path / "out", *flags).status == 0
    samples["calibration"].unlink()
    assert stl.load(tmp_path / "out" / "dataset.irpa").fingerprint() == expected
    assert find_reference(Bundle(tmp_path / "out"), None).to_dataset().fingerprint() == expected
    find_reference(Bundle(tmp_path / "out"), llama)
    assert "is not the bundle's own dataset.irpa" in caplog.text


@pytest.mark.parametrize(
    ("scheme", "flags", "tolerance"),
    [
        ("awq+gptq", [], 1e-4),
        ("gptq", ["--symmetric", "--group-size=-1"], 1e-4),
        ("fp8-static", ["--quantize-kv=fp8"], 1e-4),
        ("smoothquant", [], 0.03),  # they scale by amax / 127.5, and we by amax / 127
    ],
)
def test_transformers_runs_what_we_calibrate(command, tmp_path, scheme, flags, tolerance):
    source = write_llama(tmp_path / "source", **SMALL_LLAMA)
    samples = write_samples(tmp_path, [tokens[:24] for tokens in SAMPLES])["calibration"]
    common = ["quantize", source, "--scheme", scheme, *flags, "--calibration", samples, "-o"]
    assert command(*common, tmp_path / "ours.irpa").status == 0
    assert command(*common, tmp_path / "theirs", "--format", "compressed-tensors").status == 0
    ours, tokens = tmp_path / "ours.irpa", SAMPLES[-1][:24]
    assert error(reference_logits(tmp_path / "theirs", tokens), logits(ours, tokens)) < tolerance


@pytest.mark.parametrize(
    ("output", "flags", "message"),
    [
        ("taken", [], "is a folder"),
        ("taken", ["--format", "compressed-tensors"], "neither an empty folder"),
        ("samples.jsonl", [], "would overwrite the input"),
    ],
)
def test_a_bad_output_is_refused_before_calibrating(
    command, llama, tmp_path, output, flags, message
):
    (tmp_path / "taken" / "file").mkdir(parents=True)
    flags = [*flags, "--scheme=awq", "--calibration", write_samples(tmp_path)["calibration"]]
    status, _, err = command("quantize", llama, "-o", tmp_path / output, *flags)
    assert status == 2
    assert message in err
    assert "Calibrating" not in err
