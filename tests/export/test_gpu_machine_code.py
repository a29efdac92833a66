"""What blocks of real sizes compile to: their instructions, launches and scratch memory."""

import json
import re

import pytest

from benchmarks.gpu_speed.prepare import LLAMA_3_8B
from benchmarks.largest_models import DEEPSEEK_V3
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import compile_bundle, run_compiler
from sharktank_like.export.machine_code import read_machine_code
from sharktank_like.export.targets import GPU_TARGETS
from tests.helpers.common import slow_but
from tests.helpers.kernels import instructions_of, named

MODELS = {
    "8B": LLAMA_3_8B,
    "70B": LLAMA_3_8B
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},
    "Mixtral": LLAMA_3_8B
    | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    "Qwen3.5": {"model_type": "qwen3_5_text", "vocab_size": 1024, "hidden_size": 256},
    "DeepSeek": DEEPSEEK_V3
    | {"vocab_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 16},
}
PRODUCTS = {
    "8B": ("6144x4096", "4096x4096", "28672x4096", "4096x14336"),
    "70B": ("10240x8192", "8192x8192", "57344x8192", "8192x28672"),
}
INSTRUCTIONS = {  # for an fp8 dataset
    "gfx950": r"v_mfma_f32_\w+_f8f6f4",
    "gfx942": r"v_mfma_f32_\w+_fp8_fp8",
    "gfx1201": r"v_wmma_f32_\w+_fp8_fp8",
    "gfx1100": r"v_wmma_f32_\w+_b?f16",
    "sm_120": r"QMMA\S*E4M3\.E4M3",
    "sm_100": r"UTCQMMA",  # which is tcgen05
    "sm_90": r"QGMMA\S*E4M3\.E4M3",  # which is wgmma
    "sm_89": r"QMMA\S*E4M3\.E4M3",
    "sm_80": r"HMMA\S*BF16",
}
CARDS = ("sm_90", "gfx942", "gfx950", "sm_89")


@pytest.fixture
def export(command, tmp_path):
    def run(model, *flags, **changes):
        config = MODELS[model] | {"num_hidden_layers": 1} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = ("-o", tmp_path / "out", "--shapes-only", *flags)
        outcome = command("export", tmp_path / "config.json", *flags)
        assert outcome.status == 0, outcome.err
        return Bundle(tmp_path / "out"), outcome

    return run


def compiled_without_spills(bundle):
    compile_bundle(bundle)
    kernels = bundle.manifest.compilation.machine_code
    assert {name: code for name, code in kernels.items() if code.spilled_bytes != 0} == {}
    return kernels


def commands_in_decode(bundle):
    """Launches, copies and fills, as IREE has scheduled them."""
    flags = ("--compile-to=stream", *bundle.manifest.target_flags)
    functions = run_compiler(bundle.folder / "model.mlir", *flags).stdout.split("util.func")
    (body,) = (text for text in functions if "@decode_bs1$async(" in text.partition("\n")[0])
    return len(re.findall(r"stream\.cmd\.(?:dispatch|copy|fill)\b", body))


@pytest.mark.parametrize(
    ("model", "target"),
    [
        pytest.param(
            model,
            target,
            marks=[]
            if (model, target) in [("8B", "sm_90"), ("8B", "gfx942")]
            else pytest.mark.slow,
        )
        for model, targets in (("8B", INSTRUCTIONS), ("70B", CARDS))
        for target in targets
    ],
)
def test_a_block_in_fp8(model, target, export, command):
    bundle, outcome = export(model, "--scheme=fp8", f"--target={target}", num_hidden_layers=3)
    kernels = compiled_without_spills(bundle)
    for size in PRODUCTS[model]:
        (code,) = named(kernels, rf"linear_\w+_Lx{size}")
        assert [i for i in code.matrix_instructions if not re.match(INSTRUCTIONS[target], i)] == []
        assert code.matrix_instructions
        assert code.asynchronous_loads or target.startswith("gfx")
        assert named(kernels, rf"gemv_\w+_1x{size}")
    assert all(instructions_of(kernels, "attention"))
    assert ("no fp8 matrix instructions" in outcome.err) == (target in ("sm_80", "gfx1100"))
    assert re.search(INSTRUCTIONS[target], command("inspect", bundle.folder).out)
    (device,) = bundle.manifest.devices
    matrices = [t for n, t in device.parameters.items() if n.startswith("blk") and len(t.shape) > 1]
    assert {t.dtype for t in matrices} == {"float8_e4m3fn" + "uz" * (target == "gfx942")}

    outside_blocks = 3  # the embedding, the last norm and the head
    assert 3 * 7 < commands_in_decode(bundle) - outside_blocks <= 3 * 11


@pytest.mark.slow
@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("scheme", ["none", "int8", "int4"])
def test_other_weights_and_a_batch(scheme, target, export):
    bundle, _ = export("8B", f"--scheme={scheme}", f"--target={target}", "--bs-decode=1,8")
    kernels = compiled_without_spills(bundle)
    assert len(named(kernels, r"linear_\w+_8x")) == 5
    assert all(instructions_of(kernels, "linear_"))
    assert commands_in_decode(bundle) - 3 <= 11


@pytest.mark.slow
@pytest.mark.parametrize("target", CARDS)
def test_experts_get_fp8_matrix_instructions(target, export):
    bundle, outcome = export("Mixtral", "--scheme=fp8", f"--target={target}")
    kernels = compiled_without_spills(bundle)
    for found in instructions_of(kernels, "linear_fp8_Lx(28672x4096|4096x14336)"):
        assert re.search(INSTRUCTIONS[target], found)
    assert "notice" not in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "sm_89"])
@pytest.mark.parametrize(("head_dim", "dtype"), [(256, "bf16"), (128, "f32")])
def test_large_heads_fit_the_smallest_shared_memory(head_dim, dtype, target, export):
    bundle, _ = export("8B", f"--target={target}", f"--activation-dtype={dtype}", head_dim=head_dim)
    assert len(named(compiled_without_spills(bundle), "attention")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_delta_rule_takes_a_prompt_in_chunks_on_matrix_instructions(target, export):
    bundle, _ = export("Qwen3.5", f"--target={target}", "--activation-dtype=bf16")
    kernels = compiled_without_spills(bundle)
    assert sorted(map(bool, instructions_of(kernels, "delta_rule"))) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_latent_attention_and_fp8_blocks_get_matrix_instructions(target, export):
    bundle, _ = export("DeepSeek", "--scheme=fp8-block", f"--target={target}", "--max-seq-len=1024")
    kernels = compiled_without_spills(bundle)
    assert all(instructions_of(kernels, "attention"))
    products = instructions_of(kernels, r"linear_\w*fp8\w*_Lx")
    assert products
    assert all(re.search(INSTRUCTIONS[target], found) for found in products)


def test_scratch_memory_does_not_grow_with_the_context(export):
    def scratch(*flags):
        flags = ("--scheme=fp8", "--target=sm_90", *flags)
        bundle, outcome = export("8B", *flags, max_position_embeddings=131072)
        assert "scratch" in outcome.out
        return bundle.manifest.devices[0].scratch_bytes

    assert scratch("--max-seq-len=1024") == scratch() < 2**29
    assert scratch("--gpu-kernels=portable") > 20e9


@pytest.mark.parametrize("target", slow_but(["gfx950"], INSTRUCTIONS))
def test_the_portable_products_have_matrix_instructions(target, export):
    bundle, outcome = export("8B", "--scheme=fp8", f"--target={target}", "--gpu-kernels=portable")
    kernels, has_fp8 = compiled_without_spills(bundle), "fp8" in GPU_TARGETS[target].features
    for rows in ("L", "16"):
        for size in PRODUCTS["8B"]:
            for found in instructions_of(kernels, rf"linear_\w+_{rows}x{size}"):
                assert re.search(
                    INSTRUCTIONS[target if has_fp8 or "gfx" in target else "sm_80"], found
                )
    assert all(instructions_of(kernels, "attention_scores"))
    assert all(instructions_of(kernels, "attention_values"))
    assert ("no fp8 matrix instructions" in outcome.err) != has_fp8


def test_fp8_that_only_the_ptx_has_does_not_count(tmp_path):
    (tmp_path / "a.ptx").write_text("""
        .version 8.4
        .target sm_89
        .address_size 64
        .visible .entry product(.param .u64 at) {
          .reg .b64 p; .reg .b32 a; .reg .f32 d<4>;
          ld.param.u64 p, [at]; ld.global.b32 a, [p];
          mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32
            {d0, d1, d2, d3}, {a, a, a, a}, {a, a}, {0.0, 0.0, 0.0, 0.0};
          st.global.v4.f32 [p], {d0, d1, d2, d3};
        }""")
    on_ada, on_hopper = (read_machine_code([tmp_path / "a.ptx"], c) for c in ("sm_89", "sm_90"))
    assert "E4M3" in instructions_of(on_ada, "product")[0]
    assert instructions_of(on_hopper, "product")[0].startswith("HMMA")
