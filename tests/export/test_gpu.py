"""Whole bundles for GPUs, validated on this CPU and run on Vulkan."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import sharktank_like as stl
from benchmarks import gpu_check
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import MachineCode
from sharktank_like.export.machine_code import warn_about
from sharktank_like.export.targets import GPU_TARGETS, resolve_target
from sharktank_like.models.decoder import Model
from sharktank_like.ops.kernels.gpu.weights import to_fnuz
from sharktank_like.runtime.devices import Placement, runtime_tool
from sharktank_like.runtime.drivers import find_gpus
from sharktank_like.support import irpa
from tests.helpers.common import (
    FP8,
    SMOLLM,
    TEXT,
    apart,
    compiled,
    exported,
    slow_but,
    validate,
)
from tests.helpers.kernels import every_code, instructions_of

KINDS = ["triton", "portable"]


@pytest.mark.slow
@pytest.mark.parametrize("target", GPU_TARGETS)
def test_an_unquantized_model_compiles(one_block, target, tmp_path):
    bundle = compiled(one_block, tmp_path / "out", target=target, gpu_kernels="portable")
    manifest = Bundle(bundle).manifest
    assert manifest.activation_dtype == ("float16" if target == "vulkan" else "bfloat16")
    assert target == "vulkan" or all(instructions_of(manifest.compilation.machine_code, "linear_b"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx950", "sm_89"])
@pytest.mark.parametrize("kernels", KINDS)
def test_two_devices_compile_and_validate(one_block, target, kernels, tmp_path):
    options = {"target": target, "gpu_kernels": kernels, "tensor_parallelism_size": 2}
    report = stl.build(one_block, tmp_path / "out", **options)
    assert report.passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kernels"),
    [("gfx942", "triton"), ("sm_90", "triton"), ("gfx950", "portable"), ("sm_89", "portable")],
)
@pytest.mark.parametrize("scheme", ["int8", "smoothquant", "awq+gptq", "fp8-static"])
def test_other_schemes_compile_and_validate(one_block, scheme, target, kernels, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    options = {
        "calibration": tmp_path / "text.txt",
        "quantize_kv": "int8" if "nt" in scheme else "fp8",
        "gpu_kernels": kernels,
    }
    assert stl.build(one_block, tmp_path / "out", scheme=scheme, target=target, **options).passed


@pytest.mark.slow
def test_with_no_gpu_build_checks_the_same_mlir_and_says_so(one_block, command, tmp_path):
    if find_gpus("hip"):
        pytest.skip("this machine has an AMD GPU")
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    cache = (
        "--gpu-kernels=portable",
        "--quantize-kv=fp8",
        f"--calibration={tmp_path / 'text.txt'}",
    )
    dumps = f"--iree-hal-dump-executable-files-to={tmp_path / 'dumps'}"
    out = tmp_path / "out"
    outcome = command("build", one_block, "-o", out, "--target=MI300X", *cache, "--", dumps)
    assert outcome.status == 0, outcome.err
    assert "The device itself was NOT tested" in outcome.out
    assert "no sample completion" in outcome.err
    manifest = Bundle(out).manifest
    assert (manifest.target, manifest.kv_cache_dtype) == ("gfx942", "float8_e4m3fnuz")
    assert list((tmp_path / "dumps").glob("*.rocmasm"))
    assert all(instructions_of(manifest.compilation.machine_code, "linear_fp8"))
    for arguments in (("generate", out, "--prompt=It"), ("validate", out, "--device=hip")):
        refusal = command(*arguments)
        assert refusal.status == 2
        assert "there is no hip device" in refusal.err


def test_validation_interprets_the_kernels_and_says_so(h100_bundle, command):
    outcome = command("validate", h100_bundle, "--device=cpu", "--tokens=1,2,3")
    assert outcome.status == 0, outcome.out
    assert "NOT tested" in outcome.out
    assert "ran in Triton's interpreter" in outcome.out
    assert "greedy token" in outcome.out


def edit_launches(folder, kernel, edit):
    lines = (folder / "model.mlir").read_text().split("\n")
    edited = [edit(line) if f"flow.dispatch @{kernel}" in line else line for line in lines]
    assert edited != lines
    (folder / "model.mlir").write_text("\n".join(edited))


def swap_operands(first, second):
    def edit(line):
        listed = re.search(r"\]\((.*?)\)", line)[1]
        names = listed.split(", ")
        names[first], names[second] = names[second], names[first]
        return line.replace(listed, ", ".join(names))

    return edit


def flip_a_weight(folder):
    entries, data = irpa.read(folder / "parameters.irpa"), (folder / "parameters.irpa").read_bytes()
    codes = entries["blk.0.ffn_down.weight:float8_e4m3fn"].read()
    (folder / "parameters.irpa").write_bytes(
        data.replace(codes.tobytes(), (codes ^ 0x08).tobytes())
    )


def edit_source(folder):
    text = (folder / "kernels.json").read_text()
    (folder / "kernels.json").write_text(text.replace("own.to(tl.float32) * cos +", "own * cos -"))


FAULTS = {
    "a weight": (flip_a_weight, "at ffn_down"),
    "lengths for starts": (
        lambda folder: edit_launches(folder, "attention", swap_operands(2, 3)),
        "at attention",
    ),
    "a short grid": (
        lambda folder: edit_launches(
            folder,
            "rotary",
            lambda line: re.sub(r"\[(%\w+), %\w+, (%\w+)\]", r"[\1, \2, \2]", line),
        ),
        "at rotary_q",
    ),
    "the layer for the table's width": (
        lambda folder: edit_launches(folder, "attention", swap_operands(6, 8)),
        r"memory, at attention_\w+ reads outside page_ids",
    ),
    "the kernel's source": (edit_source, "at rotary_q"),
}


@pytest.mark.parametrize("fault", slow_but(["a weight", "the layer for the table's width"], FAULTS))
def test_the_interpreter_catches_planted_faults(h100_bundle, fault, tmp_path):
    plant, place = FAULTS[fault]
    plant(shutil.copytree(h100_bundle, tmp_path / "out"))
    report = validate(tmp_path / "out", placement=Placement("cpu"))
    assert not report.passed
    assert re.search(place, report.verdict()), report


@pytest.mark.parametrize(
    ("old", "new"), [("import triton", "import tri ton"), ("tl.dot(", "tl.dut(")]
)
def test_a_damaged_kernel_source_is_named(h100_bundle, old, new, command, tmp_path):
    path = shutil.copytree(h100_bundle, tmp_path / "out") / "kernels.json"
    path.write_text(path.read_text().replace(old, new))
    outcome = command("validate", tmp_path / "out", "--device=cpu")
    assert outcome.status == 2
    assert "kernels.json is damaged" in outcome.err


def test_without_triton_the_portable_kernels_come_with_a_notice(
    one_block, h100_bundle, command, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "triton", None)
    flags = ("-o", tmp_path / "out", "--target=h100", "--scheme=fp8", "--skip-prefill")
    outcome = command("export", one_block, *flags)
    assert re.search(r"portable GPU kernels are used.*pip install \".\[gpu\]", outcome.err)
    assert "no fp8 matrix instructions here" in outcome.err
    assert not Bundle(tmp_path / "out").manifest.triton_kernels
    for arguments in (
        ("export", one_block, *flags, "--gpu-kernels=triton"),
        ("validate", h100_bundle, "--device=cpu"),
    ):
        refusal = command(*arguments)
        assert refusal.status == 2
        assert "Triton is not installed" in refusal.err


def test_all_254_codes_keep_their_values_in_fnuz():
    codes = every_code(FP8)
    assert len(codes) == 254
    assert (to_fnuz(codes).float() * 2).equal(codes.float())


def test_lost_instructions_and_spills_are_reported(caplog):
    kernels = {
        "linear_fp8_Lx64x64": MachineCode(("v_mfma_f32_16x16x16_bf16",), 0),
        "linear_fp8_16x64x64": MachineCode(("v_mfma_f32_16x16x32_fp8_fp8",), 8),
    }
    warn_about(kernels, "gfx942")
    assert re.search("WARNING: 1 fp8 products have NO .*: linear_fp8_Lx64x64$", caplog.text, re.M)
    assert "1 kernels spill registers on gfx942: linear_fp8_16x64x64" in caplog.text


def test_product_names_and_unknown_targets():
    names = [resolve_target(name).name for name in ("mi300x", "H100", "RTX 4090")]
    assert names == ["gfx942", "sm_90", "sm_89"]
    with pytest.raises(stl.InputError, match=r"(?s)unknown target 'v100'.*gfx950.*h100.*vulkan"):
        resolve_target("v100")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "vulkan", "tensor_parallelism_size": 2}, "use a pipeline"),
        ({"target": "vulkan", "activation_dtype": "bf16"}, "no bfloat16"),
        ({"target": "sm_89", "block_seq_stride": 8}, "multiple of 16"),
        ({"target": "vulkan", "gpu_kernels": "triton"}, "for AMD and NVIDIA"),
        ({"target": "cpu", "gpu_kernels": "portable"}, "is for a GPU"),
        ({"target": "sm_89", "gpu_kernels": "fast"}, "triton or portable, not 'fast'"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(one_block, options, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        exported(one_block, tmp_path / "out", **options)


@pytest.mark.usefixtures("vulkan")
def test_a_tiny_model_runs_on_vulkan(one_block, tmp_path):
    bundle, recording = tmp_path / "out", tmp_path / "eager.npz"
    output = apart("-m", "tools.build", one_block, "-o", bundle, "--target=vulkan")
    assert "It ran on" in output
    assert "Completion" in output
    assert "predicts what eager torch did" in apart("-m", "tools.validate", bundle, "--self-check")
    lines = (bundle / "README.md").read_text().splitlines()
    program, *flags = next(line for line in lines if "--module=" in line).split()
    shown = subprocess.run([runtime_tool(program), *flags], cwd=bundle, capture_output=True)
    assert b"1x1x301xf32=" in shown.stdout, shown.stderr
    gpu_check.record(bundle, recording, prompt_tokens=20, new_tokens=4)
    result = apart("benchmarks/gpu_check.py", "check", bundle, recording, "--repeats=1")
    assert json.loads(result)["passed"]


@pytest.mark.slow
@pytest.mark.usefixtures("vulkan")
def test_a_cut_of_smollm2_in_fp8_runs_on_vulkan(tmp_path):
    """Its first four blocks, as lavapipe takes a minute for each pass over all thirty."""
    model = Model.of(stl.load(SMOLLM))
    decoder = replace(model.decoder, blocks=model.decoder.blocks[:4])
    theta = stl.Theta(model.theta.tree | {"blk": {n: model.theta("blk", n) for n in range(4)}})
    replace(model, decoder=decoder, theta=theta).to_dataset().save(tmp_path / "cut.irpa")
    flags = ("--target=vulkan", "--block-seq-stride=16")
    assert "It ran on" in apart(
        "-m", "tools.build", tmp_path / "cut.irpa", "-o", tmp_path / "out", *flags
    )
