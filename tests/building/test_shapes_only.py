"""`export --shapes-only`, and the memory plan that export prints."""

import json
import shutil

import pytest

from sharktank_like.bundle.folder import Bundle
from tests.helpers.common import edited_copy, exported


@pytest.mark.parametrize(
    ("scheme", "kernels"),
    [(scheme, "portable") for scheme in ("none", "fp8", "int4")]
    + [pytest.param("int4", "triton", marks=pytest.mark.slow)],
)
def test_a_config_alone_gives_the_same_module_but_for_its_probes(
    llama, scheme, kernels, tmp_path, command
):
    config = shutil.copy(llama / "config.json", tmp_path / "tiny.json")
    flags = (f"--scheme={scheme}", "--target=mi325x", "--tensor-parallelism-size=2", "--json")
    flags += (f"--gpu-kernels={kernels}",)
    outcome = command("export", config, "-o", tmp_path / "shapes", "--shapes-only", *flags)
    real = exported(
        llama,
        tmp_path / "real",
        scheme,
        target="gfx942",
        tensor_parallelism_size=2,
        gpu_kernels=kernels,
    )
    ours, whole = (
        (f / "model.mlir").read_text().split("\n\n") for f in (tmp_path / "shapes", real.folder)
    )
    assert ours == [part for part in whole if "@probe_" not in part]
    assert not list((tmp_path / "shapes").glob("*.irpa"))

    memory = json.loads(outcome.out)["memory"]
    assert (memory["chip"], memory["capacity_bytes"]) == ("mi325x", 256 * 2**30)
    for planned, device in zip(memory["devices"], real.manifest.devices, strict=True):
        size = (real.folder / device.archive).stat().st_size
        assert size - 20_000 < planned["weight_bytes"] < size
        assert planned["cache_bytes_per_token"] == 3 * 2 * 12 * 2
        assert planned["scratch_bytes"] == device.scratch_bytes > 0
        room = 0.9 * 256 * 2**30 - planned["weight_bytes"] - planned["scratch_bytes"]
        assert planned["tokens_that_fit"] == pytest.approx(room / 144, abs=32)


def test_what_needs_weights_is_refused(llama, tmp_path, command):
    output = tmp_path / "out"
    assert "tokens of cache fit" in command("export", llama, "-o", output, "--shapes-only").out
    assert not Bundle(output).manifest.origin.has_weights
    assert "--shapes-only" in command("generate", output, "--tokens=1").err
    calibrated = ("--shapes-only", "--scheme=gptq", "--calibration=text.txt")
    assert (
        "calibration needs the weights" in command("export", llama, "-o", output, *calibrated).err
    )
    quantized = edited_copy(llama, tmp_path / "m", {"quantization_config": {"quant_method": "fp8"}})
    assert "name the --scheme" in command("export", quantized, "-o", output, "--shapes-only").err
