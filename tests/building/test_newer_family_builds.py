"""The families with newer layers, compiled. Options are away from their defaults."""

import json

import pytest
import torch

import sharktank_like as stl
from benchmarks.largest_models import CASES
from sharktank_like.bundle.folder import Bundle
from tests.helpers.common import error, random_tokens
from tests.helpers.families import write_with_model
from tests.helpers.kernels import instructions_of

pytestmark = pytest.mark.slow

TOKENS = random_tokens(45)
ONE_DEVICE, RANKS, STAGES = {}, {"tensor_parallelism_size": 2}, {"pipeline_parallelism_size": 2}
LAYOUTS = {
    "gemma": ONE_DEVICE,
    "gemma2": STAGES,
    "gemma3": ONE_DEVICE,
    "gemma4_text": RANKS,
    "gemma4_text, experts, keys as values": STAGES,
    "phi3, longrope on a part, tied": ONE_DEVICE,
    "olmo2": RANKS,
    "olmo3": ONE_DEVICE,
    "granite": ONE_DEVICE,
    "smollm3": ONE_DEVICE,
    "gpt_neox": ONE_DEVICE,
    "mistral3": ONE_DEVICE,
    "qwen2_moe": RANKS,
    "glm4_moe": ONE_DEVICE,
    "gpt_oss": RANKS,
    "deepseek_v2": STAGES,
    "deepseek_v3": RANKS | {"expert_parallel": True},
    "qwen3_next": RANKS,
    "qwen3_5": STAGES,
    "qwen3_5_moe": ONE_DEVICE,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_chunks_and_decode_match_transformers(name, tmp_path, monkeypatch):
    model = write_with_model(name, tmp_path / "in")
    options = {"scheme": "none", "kv_cache_dtype": "float32", "block_seq_stride": 16}
    assert stl.build(tmp_path / "in", tmp_path / "out", **options, **LAYOUTS[name]).passed
    monkeypatch.setattr("sharktank_like.runtime.generation.TOKENS_PER_CALL", 16)
    monkeypatch.setattr("sharktank_like.runtime.compiled._CPU_TOKENS_PER_PREFILL", 16)
    ours = stl.LLM(tmp_path / "out")
    new = ours.generate(TOKENS, max_new_tokens=16, ignore_eos=True)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS + new])).logits[0]
    assert error(ours.logits(TOKENS + new), expected) < 1e-4
    assert new == expected[len(TOKENS) - 1 : -1].argmax(-1).tolist()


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
