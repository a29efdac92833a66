"""The families with newer layers, compiled. Options are away from their defaults."""

import json

import pytest
import torch

import sharktank_like as stl
from benchmarks.largest_models import CASES
from sharktank_like import ops
from sharktank_like.bundle.folder import Bundle
from sharktank_like.ops.registry import Op
from tests.helpers.common import error, random_tokens
from tests.helpers.families import write_with_model
from tests.helpers.kernels import instructions_of

pytestmark = pytest.mark.slow

OPS = {op.name: op for op in vars(ops).values() if isinstance(op, Op)}
TOKENS = random_tokens(45)
SHARDED = {"tensor_parallelism_size": 2, "pipeline_parallelism_size": 2}
FAMILIES = {
    "gemma": {},
    "gemma2": {},
    "gemma3": {},
    "gemma4_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
    "gemma4_text, experts, keys as values": {},
    "phi3, longrope on a part, tied": {},
    "olmo2": {},
    "olmo3": {},
    "granite": {},
    "smollm3": {},
    "gpt_neox": {},
    "mistral3": {},
    "qwen2_moe": {},
    "glm4_moe": {},
    "gpt_oss": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_on_two_stages_of_two_ranks_it_matches_transformers(name, tmp_path, monkeypatch):
    model = write_with_model(name, tmp_path / "in", **FAMILIES[name])
    options = {"scheme": "none", "kv_cache_dtype": "float32", "block_seq_stride": 16}
    options["expert_parallel"] = name == "deepseek_v3"
    assert stl.build(tmp_path / "in", tmp_path / "out", **options, **SHARDED).passed
    monkeypatch.setattr("sharktank_like.runtime.generation.TOKENS_PER_CALL", 16)
    monkeypatch.setattr("sharktank_like.runtime.compiled._CPU_TOKENS_PER_PREFILL", 16)
    ours = stl.LLM(tmp_path / "out")
    new = ours.generate(TOKENS, max_new_tokens=16, ignore_eos=True)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS + new])).logits[0]
    assert error(ours.logits(TOKENS + new), expected) < 1e-4
    assert new == expected[len(TOKENS) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("target", ["cpu", "h100", "mi300x"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_op_has_a_kernel_of_ours_with_no_drawback(name, target, tmp_path, monkeypatch):
    """Only tracing: each kernel is compiled and checked by its feature."""
    monkeypatch.setattr("sharktank_like.export.triton_binaries.compile_kernels", lambda *_: {})
    model = write_with_model(name, source := tmp_path / "in", **FAMILIES[name])
    if target != "cpu":  # as they are published; a GPU would round f32 weights, and say so
        model.bfloat16().save_pretrained(source)
    stl.export_bundle(source, tmp_path / "out", scheme="fp8", target=target, **SHARDED)
    kernels = Bundle(tmp_path / "out").manifest.kernels
    assert [choice for choice in kernels if choice.drawback] == []
    backend = "cpu" if target == "cpu" else "triton"
    for choice in kernels:
        assert choice.kernel in {k.name for k in OPS[choice.op].kernels if k.backend == backend}
    assert not any("linalg." in path.read_text() for path in (tmp_path / "out").glob("*.mlir"))


_QWEN3_NEXT = {  # the sizes of Qwen3-Next-80B are the defaults of transformers
    "model_type": "qwen3_next",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
REAL_SIZES = {
    "deepseek": (
        CASES["deepseek-v3"][0] | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        "fp8-block",
    ),
    "gpt-oss": (CASES["gpt-oss-120b"][0] | {"num_hidden_layers": 1}, "mxfp4"),
    "qwen3-next": (_QWEN3_NEXT, "fp8"),
    "gemma4": ({"model_type": "gemma4_text", "dtype": "bfloat16", "num_hidden_layers": 2}, "fp8"),
}


@pytest.mark.parametrize("target", ["h200", "mi300x"])
@pytest.mark.parametrize("name", REAL_SIZES)
def test_real_sizes_have_matrix_instructions_and_no_spills(name, target, tmp_path, caplog):
    (config, scheme), path, out = REAL_SIZES[name], tmp_path / "config.json", tmp_path / "out"
    path.write_text(json.dumps(config))
    stl.export_bundle(path, out, shapes_only=True, scheme=scheme, target=target)
    manifest = Bundle(out).manifest
    kernels = manifest.triton_kernels
    assert {name: code.spilled_bytes for name, code in kernels.items() if code.spilled_bytes} == {}
    assert all(instructions_of(kernels, r"attention"))
    assert "lowered" not in caplog.text and "NO fp8" not in caplog.text
