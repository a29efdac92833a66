"""What products of real sizes compile to, with inputs in blocks and with 4-bit floats."""

import json
import math
import re

import pytest

from benchmarks.gpu_speed.prepare import LLAMA_3_8B
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.export.machine_code import read_amd, warn_about
from sharktank_like.quantization import rounding
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.quantizers import NVFP4Quantizer
from tests.helpers.kernels import instructions_of

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
CASES = {
    ("fp8-block", "gfx950"): r"v_mfma_f32_\w+_f8f6f4$",
    ("fp8-block", "gfx942"): r"v_mfma_f32_\w+_fp8_fp8",
    ("fp8-block", "gfx1201"): r"v_wmma_f32_\w+_fp8_fp8",
    ("fp8-block", "sm_120"): r"QMMA\S*E4M3\.E4M3",
    ("fp8-block", "b200"): "UTCQMMA",
    ("fp8-block", "h200"): r"QGMMA\S*E4M3\.E4M3",
    ("fp8-block", "sm_89"): r"QMMA\S*E4M3\.E4M3",
    ("mxfp4-w4a4", "gfx950"): r"v_mfma_scale_f32_\w+_f8f6f4_e2m1",
    ("mxfp4-w4a4", "sm_120"): r"OMMA\.SF\S*E2M1\.E2M1\.E8",
    ("mxfp4-w4a4", "b200"): "UTCOMMA$",
    ("nvfp4-w4a4", "sm_120"): r"OMMA\.SF\S*E2M1\.E2M1\.UE4M3",
    ("nvfp4-w4a4", "b200"): r"UTCOMMA\.4X",
    ("mxfp4", "gfx950"): r"v_mfma_f32_\w+_bf16",
    ("mxfp4", "h200"): r"HGMMA\S*BF16",
    ("nvfp4", "b200"): "UTCHMMA",
}
BITS = {"fp8": 8, "mxfp4": 4.25, "nvfp4": 4.5}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_block_with_experts(case, command, tmp_path, monkeypatch):
    (scheme, target), config = case, tmp_path / "config.json"
    config.write_text(json.dumps(LLAMA_3_8B | MIXTRAL | {"num_hidden_layers": 1}))
    if scheme == "nvfp4-w4a4":  # shapes cannot be calibrated, and the scale's value is no matter
        scheme, quantizer = "nvfp4", NVFP4Quantizer(scale=1)
        monkeypatch.setattr(rounding, "dynamic_quantizer", lambda _: quantizer)
    flags = ("--shapes-only", f"--scheme={scheme}", f"--target={target}")
    outcome = command("export", config, "-o", tmp_path / "out", *flags)
    assert outcome.status == 0 and "notice" not in outcome.err, outcome.err
    bundle = Bundle(tmp_path / "out")
    compile_bundle(bundle)
    kernels = bundle.manifest.compilation.machine_code
    assert [name for name, code in kernels.items() if code.spilled_bytes] == []
    for size in ("6144x4096", "4096x4096", "28672x4096", "4096x14336"):
        for found in instructions_of(kernels, rf"linear_\w+_Lx{size}"):
            assert re.match(CASES[case], found)
    parameters = bundle.manifest.devices[0].parameters.items()
    stored = sum(
        math.prod(t.shape) * parse_dtype(t.dtype).itemsize for n, t in parameters if "blk" in n
    )
    weights = 4096 * (6144 + 4096 + 8 * 3 * 14336)
    assert 8 * stored / weights == pytest.approx(BITS[scheme.partition("-")[0]], rel=0.04)


def test_fp8_instructions_do_not_count_for_a_4_bit_product(caplog):
    def kernel(name, modifiers):
        line = f"v_mfma_scale_f32_32x32x64_f8f6f4 v[0:15], v[16:19], v[20:23], 0 {modifiers}"
        return f".type {name},@function\n{line}\n.symbol: {name}.kd\n.vgpr_spill_count: 0\n"

    kernels = read_amd(kernel("linear_fp4_a", "cbsz:4 blgp:4") + kernel("linear_fp4_b", "cbsz:4"))
    warn_about(kernels, "gfx950")
    assert "1 fp4 products have NO fp4 matrix instructions" in caplog.text
    assert caplog.text.rstrip().endswith("slow: linear_fp4_b")
