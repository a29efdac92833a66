"""One quick build for each feature that people come for. The slow tests combine them."""

import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from tests.helpers.common import TEXT, error, random_tokens, reference_logits
from tests.helpers.families import write_with_model

TOKENS = random_tokens(40)


def test_fp8_with_tensor_parallelism(one_block, tmp_path):
    assert stl.build(one_block, tmp_path, scheme="fp8", tensor_parallelism_size=2).passed
    assert len(Bundle(tmp_path).manifest.devices) == 2
    assert error(stl.LLM(tmp_path).logits(TOKENS), reference_logits(one_block, TOKENS)) < 0.1


def test_a_quantized_cache(one_block, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 9, encoding="utf-8")
    options = {"scheme": "none", "quantize_kv": "fp8", "calibration": tmp_path / "text.txt"}
    assert stl.build(one_block, tmp_path / "out", **options).passed
    assert Bundle(tmp_path / "out").manifest.kv_cache_dtype == "float8_e4m3fn"
    distance = error(stl.LLM(tmp_path / "out").logits(TOKENS), reference_logits(one_block, TOKENS))
    assert 1e-3 < distance < 0.1


def test_experts(tmp_path, command):
    model = write_with_model("mixtral", tmp_path / "m")
    options = {"scheme": "none", "kv_cache_dtype": "float32", "top_k": 3}
    assert stl.build(tmp_path / "m", tmp_path / "out", **options).passed
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    assert error(stl.LLM(tmp_path / "out").logits(TOKENS), expected) < 1e-4
    assert (
        "predicts what eager torch did" in command("validate", tmp_path / "out", "--self-check").out
    )
