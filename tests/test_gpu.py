"""GPU targets: their machine code is read, and their MLIR runs on this CPU and on Vulkan."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import sharktank_like as stl
from benchmarks import gpu_check
from sharktank_like.export.bundle import Bundle
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.export.machine_code import warn_about
from sharktank_like.export.manifest import MachineCode
from sharktank_like.export.targets import GPU_TARGETS, resolve_target
from sharktank_like.models.decoder import Model
from sharktank_like.models.layers import Attention
from sharktank_like.ops.gpu.weights import to_fnuz
from sharktank_like.runtime.devices import find_gpus
from tests.helpers import FP8, SMOLLM, TEXT, compiled, exported, slow_but, write_llama
from tests.test_docs import ROOT
from tests.test_kernels import every_code, linear, quantize, random_theta

LLAMA_3_8B_BLOCK = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
BLOCK_PRODUCTS = ("6144x4096", "4096x4096", "28672x4096", "4096x14336")
INSTRUCTIONS = {  # for an fp8 dataset
    "gfx950": r"v_mfma_f32_\w+_f8f6f4",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx1201": r"v_wmma_f32_\w+_fp8_fp8",
    "gfx1100": r"v_wmma_f32_\w+_b?f16",
    "sm_120": r"mma\.sync.*e4m3\.e4m3",
    "sm_90": r"mma\.sync.*e4m3\.e4m3",
    "sm_89": r"mma\.sync.*e4m3\.e4m3",
    "sm_80": r"mma\.sync.*f16",
}


@pytest.fixture(scope="module")
def one_block(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_block")
    return write_llama(folder, torch.bfloat16, tokenizer=True, num_hidden_layers=1)


@pytest.fixture
def vulkan():
    if not find_gpus("vulkan"):
        pytest.skip("there is no Vulkan driver; .ci/run shows how to install lavapipe")


def machine_code_at_8b(command, folder, *flags, compiler_flags=()):
    (folder / "config.json").write_text(json.dumps(LLAMA_3_8B_BLOCK))
    exporting = command("export", folder / "config.json", "-o", folder / "out", *flags)
    assert exporting.status == 0, exporting.err
    compile_bundle(Bundle(folder / "out"), compiler_flags)
    return Bundle(folder / "out").manifest.compilation.machine_code, exporting.err


def instructions_of(kernels, pattern):
    found = [
        " ".join(code.matrix_instructions) for n, code in kernels.items() if re.match(pattern, n)
    ]
    assert found, pattern
    return found


@pytest.mark.parametrize("target", slow_but(["gfx950", "sm_89"], INSTRUCTIONS))
def test_every_product_of_an_8b_block_has_matrix_instructions(target, command, tmp_path):
    flags = ("--shapes-only", "--scheme=fp8", f"--target={target}")
    kernels, notices = machine_code_at_8b(command, tmp_path, *flags)
    for rows in ("L", "16"):
        for size in BLOCK_PRODUCTS:
            for found in instructions_of(kernels, rf"linear_\w+_{rows}x{size}"):
                assert re.search(INSTRUCTIONS[target], found), (rows, size)
    assert all(instructions_of(kernels, "attention_scores"))
    assert all(instructions_of(kernels, "attention_values"))
    unknown = [None] if target.startswith("sm_") and not shutil.which("ptxas") else []
    assert {n for n, code in kernels.items() if code.spilled_bytes not in (0, *unknown)} == set()

    has_fp8 = "fp8" in GPU_TARGETS[target].features
    assert ("no fp8 matrix instructions" in notices) != has_fp8
    (device,) = Bundle(tmp_path / "out").manifest.devices
    matrices = [t for n, t in device.parameters.items() if n.startswith("blk") and len(t.shape) > 1]
    assert {t.dtype for t in matrices} == {"float8_e4m3fn" + "uz" * (target == "gfx942")}
    assert re.search(INSTRUCTIONS[target], command("inspect", tmp_path / "out").out)


@pytest.mark.slow
@pytest.mark.parametrize("target", GPU_TARGETS)
def test_an_unquantized_model_compiles(one_block, target, tmp_path):
    manifest = Bundle(compiled(one_block, tmp_path / "out", target=target)).manifest
    assert manifest.activation_dtype == ("float16" if target == "vulkan" else "bfloat16")
    assert target == "vulkan" or all(instructions_of(manifest.compilation.machine_code, "linear_b"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx950", "sm_89"])
def test_two_devices_compile_and_validate(one_block, target, tmp_path):
    report = stl.build(one_block, tmp_path / "out", target=target, tensor_parallelism_size=2)
    assert report.passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx950", "sm_89"])
@pytest.mark.parametrize("scheme", ["int8", "smoothquant", "awq+gptq", "fp8-static"])
def test_other_schemes_compile_and_validate(one_block, scheme, target, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    options = {
        "calibration": tmp_path / "text.txt",
        "quantize_kv": "int8" if "nt" in scheme else "fp8",
    }
    assert stl.build(one_block, tmp_path / "out", scheme=scheme, target=target, **options).passed


@pytest.mark.slow
def test_with_no_gpu_build_checks_the_same_mlir_and_says_so(one_block, command, tmp_path):
    if find_gpus("hip"):
        pytest.skip("this machine has an AMD GPU")
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    cache = ("--quantize-kv=fp8", f"--calibration={tmp_path / 'text.txt'}")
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


@pytest.mark.parametrize("target", ["gfx950", "gfx942", "sm_80", "vulkan"])
def test_every_form_of_the_fp8_product_is_exact(target):
    codes = every_code(FP8)
    weight = stl.StaticScaledQuantizer(scale=1, dtype=FP8).quantize(codes.float()[:, None])
    leaves = {"a.weight": weight, "a.q_input": stl.StaticScaledQuantizer(scale=1, dtype=FP8)}
    x = torch.cat([codes.float(), torch.tensor([464, 465, 1e4, -1e4])])[:, None]
    report = stl.validate_layer(linear, stl.Theta(leaves), x, target=target)
    assert max(check.error for check in report.checks) == 0


def test_every_tie_rounds_as_in_torch():
    values = every_code(FP8).float().sort().values
    x, theta = (
        (values[1:] + values[:-1])[None] / 2,
        {"q": stl.StaticScaledQuantizer(scale=1, dtype=FP8)},
    )
    report = stl.validate_layer(quantize, stl.Theta(theta), x, target="sm_89")
    assert max(check.error for check in report.checks) == 0


def test_all_254_codes_keep_their_values_in_fnuz():
    codes = every_code(FP8)
    assert len(codes) == 254
    assert (to_fnuz(codes).float() * 2).equal(codes.float())


def test_f16_attention_with_large_scores_stays_finite():
    layer = Attention(1, 1, 64)
    leaves = random_theta(layer, 8, torch.float16)
    for name in ("attn_q", "attn_k"):
        leaves |= {f"{name}.weight": torch.zeros(64, 8), f"{name}.bias": torch.full([64], 40.0)}
    x = torch.randn(1, 32, 8).half()
    assert stl.validate_layer(layer, stl.Theta(leaves), x, target="sm_80").passed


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
    ],
)
def test_what_a_gpu_cannot_do_is_refused(one_block, options, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        exported(one_block, tmp_path / "out", **options)


def apart(*arguments):
    """In another process, since an open lavapipe device keeps a core busy for good."""
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.usefixtures("vulkan")
def test_a_tiny_model_runs_on_vulkan(one_block, tmp_path):
    bundle, recording = tmp_path / "out", tmp_path / "eager.npz"
    output = apart("-m", "tools.build", one_block, "-o", bundle, "--target=vulkan")
    assert "It ran on" in output
    assert "Completion" in output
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
