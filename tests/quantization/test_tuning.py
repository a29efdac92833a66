import fcntl
from dataclasses import replace

import pytest
import torch

import sharktank_like as stl
from sharktank_like.models.decoder import Model
from sharktank_like.quantization import distilling, tuning
from sharktank_like.quantization.progress import Progress
from sharktank_like.quantization.smoothing import NoiseCost, tuned_factors
from tests.helpers import families
from tests.helpers.calibrating import kl_between, quantize_with_report, write_samples
from tests.helpers.common import random_tokens, slow_but

SHORT = {"calibration_samples": 8, "calibration_length": 8, "tune": True}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sharktank-like" / "tuning"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(tuning, "_OWN_SAMPLES", 8)
    monkeypatch.setattr(distilling, "_TOKENS_PER_STEP", 32)


def storage_of(dataset):
    leaves = dataset.root_theta.flatten().items()
    return {name: (leaf.to_record(), leaf.plane_types) for name, leaf in leaves}


def test_it_beats_the_best_methods_on_other_tokens(llama, tmp_path, cache):
    scheme = "gptq+int3"
    samples = write_samples(tmp_path, [random_tokens(32, seed) for seed in range(16)])
    tuned, report = quantize_with_report(llama, scheme, tune=True, **samples)
    others = [random_tokens(32, seed) for seed in range(100, 130)]
    untuned = stl.quantize(llama, scheme, **samples)
    assert kl_between(llama, tuned, others) < kl_between(llama, untuned, others)
    assert "guided rounding" in str(report)
    assert list(cache.iterdir()) == []


CASES = {
    "gpt2": ("int4", {}),
    "gpt_oss": ("smoothquant", {"quantize_head": True}),
    "gemma4_text": ("nvfp4", {"quantize_kv": "int8"}),
    "qwen3_next": ("fp8-static", {}),
    "deepseek_v3": ("fp8-block", {}),
    "llama4_text": ("mxfp4-w4a4", {}),
}


@pytest.mark.parametrize("name", slow_but(["gpt2"], CASES))
def test_the_format_stays(name, quick, tmp_path):
    source, (scheme, flags) = families.write(name, tmp_path / "hf"), CASES[name]
    tuned = storage_of(stl.quantize(source, scheme, **SHORT, **flags))
    plain = storage_of(stl.quantize(source, scheme, **SHORT | {"tune": False}, **flags))
    assert tuned.keys() == plain.keys()
    rounded = [name for name, (record, _) in plain.items() if record]
    assert rounded
    assert [tuned[name] for name in rounded] == [plain[name] for name in rounded]


def test_tuned_factors_lower_the_error_of_int8_products_where_it_matters():
    torch.manual_seed(0)
    x, weight = torch.randn(4000, 256) * torch.randn(256).exp(), torch.randn(48, 256)
    weight[:8, :64] *= 8
    usual, int8 = (
        (x.abs().amax(0) / weight.abs().amax(0)).sqrt(),
        stl.DynamicScaledQuantizer(dtype=torch.int8),
    )
    cost = NoiseCost(weight, x[:2000], [torch.diag((torch.arange(48) < 8).float())])

    def loss(factors):
        """On other tokens, in the 8 rows that matter, with what GPTQ leaves of their noise."""
        inputs, rows = x[2000:] / factors, weight[:8] * factors
        noises = [stl.ops.quantize(side, int8) - side for side in (inputs, rows)]
        return (noises[0] @ rows.T).square().sum() + 0.3 * (inputs @ noises[1].T).square().sum()

    assert loss(tuned_factors([cost], usual, torch.arange(256))) < 0.95 * loss(usual)


def test_a_stage_that_does_harm_is_dropped(one_block, quick, monkeypatch):
    monkeypatch.setattr(distilling, "_RATE", 30)
    dropped, report = quantize_with_report(one_block, "int4", **SHORT)
    assert "no better, so dropped" in str(report.tuning[-1])
    monkeypatch.setattr(tuning, "distill", lambda student, *_: student.theta)
    assert stl.quantize(one_block, "int4", **SHORT).fingerprint() == dropped.fingerprint()


def test_tuned_scales_undo_an_error_that_scales_can(one_block, quick, tmp_path):
    model = Model.of(stl.load(one_block))
    leaves = stl.quantize(one_block, "int8").root_theta.flatten()
    weight = leaves["blk.0.ffn_down.weight"]
    planes = weight.planes | {"scale": weight.planes["scale"].map(lambda scale: 1.1 * scale)}
    theta = stl.Theta(leaves | {weight.name: weight.with_planes(weight.shape, planes)})
    samples = [random_tokens(32, seed) for seed in range(40)]
    teacher = distilling.Teacher(model, samples, torch.float32)
    student, plan = replace(model, theta=theta), {"blk.0.ffn_down": None}
    tuned = distilling.distill(student, plan, teacher, 8, Progress(tmp_path))
    assert teacher.kl_of(tuned) < 0.3 * teacher.kl_of(theta)


@pytest.mark.parametrize(
    "kill_at", slow_but(["guided"], ["methods", "guidance", "guided", "scales"])
)
def test_after_a_kill_it_goes_on_to_the_same_bytes(
    llama, quick, kill_at, monkeypatch, caplog, cache
):
    written, keep, is_armed = [], Progress.keep, False

    def keep_or_die(self, name, part):
        if is_armed and sum(folder == kill_at for folder in written) == (
            8 if kill_at == "scales" else 2
        ):
            raise KeyboardInterrupt
        written.append(self.folder.name)
        return keep(self, name, part)

    monkeypatch.setattr(Progress, "keep", keep_or_die)
    whole, report = quantize_with_report(llama, "awq", quantize_kv="fp8", **SHORT)
    count, is_armed, written[:] = len(written), True, []
    with pytest.raises(KeyboardInterrupt):
        stl.quantize(llama, "awq", quantize_kv="fp8", **SHORT)
    with next(cache.glob("*/lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(stl.InputError, match="another process is tuning"):
            stl.quantize(llama, "awq", quantize_kv="fp8", **SHORT)
    is_armed = False
    resumed, again = quantize_with_report(llama, "awq", quantize_kv="fp8", **SHORT)
    assert "goes on from where an earlier run stopped" in caplog.text
    assert len(written) <= count + 3  # at most a part of one pass is done twice
    assert (resumed.fingerprint(), again.to_json()) == (whole.fingerprint(), report.to_json())


@pytest.mark.parametrize(
    ("arguments", "step"),
    [
        (["quantize"], "types.dataset.Dataset.save"),
        (
            ["quantize", "--format=compressed-tensors"],
            "checkpoints.writing.compressed_folder.find_config",
        ),
        (["build"], "building.bundles._export"),
    ],
)
def test_a_failure_after_tuning_loses_none_of_it(
    one_block, quick, command, arguments, step, monkeypatch, tmp_path, cache
):
    def fail(*_):
        raise stl.InputError("the disk is full")

    flags = ["--scheme=int8", "--tune", "--calibration-samples=8", "--calibration-length=8"]
    with monkeypatch.context() as patch:
        patch.setattr(f"sharktank_like.{step}", fail)
        failed = command(*arguments, one_block, "-o", tmp_path / "out", *flags)
    assert "the disk is full" in failed.err
    assert f"progress stays in {cache}" in failed.err

    monkeypatch.setattr(Progress, "keep", fail)
    assert command("quantize", one_block, "-o", tmp_path / "again.irpa", *flags).status == 0
    assert list(cache.iterdir()) == []
