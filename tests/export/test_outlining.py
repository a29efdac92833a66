"""What large sharded modules do, tried on tiny ones: one compiled block serves every layer."""

import math
import re

import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export import paged_llm
from tests.helpers.common import (
    TEXT,
    compiled,
    error,
    exported,
    placed_ir,
    random_tokens,
    reference_logits,
    validate,
    write_llama,
)


@pytest.fixture
def always_outlined(monkeypatch):
    monkeypatch.setattr(paged_llm, "MOST_INLINED_BLOCKS", 0)


@pytest.mark.parametrize(("size", "blocks", "calls"), [(2, 32, 0), (2, 33, 33), (1, 65, 0)])
def test_only_large_sharded_modules_are_outlined(tmp_path, size, blocks, calls):
    source = write_llama(tmp_path / "m", num_hidden_layers=blocks)
    bundle = exported(source, tmp_path / "out", tensor_parallelism_size=size)
    mlir = (bundle.folder / "model.mlir").read_text()
    assert len(re.findall(r"util.call @\w+_outlined", mlir)) == 2 * calls  # prefill and score


@pytest.mark.usefixtures("always_outlined")
def test_logits_and_text_are_those_of_the_whole_model(llama, tmp_path):
    options = {"tensor_parallelism_size": 2, "kv_cache_dtype": "float32"}
    bundle, tokens = compiled(llama, tmp_path / "out", **options), random_tokens(40)
    assert error(stl.LLM(bundle).logits(tokens), reference_logits(llama, tokens)) < 1e-5
    prompts = ["It was", "the"]
    assert stl.LLM(bundle).generate(prompts) == stl.LLM(llama).generate(prompts)
    assert validate(bundle).passed


@pytest.mark.usefixtures("always_outlined")
def test_only_partial_sums_are_copied(llama, tmp_path):
    options = {"target": "gfx1100", "gpu_kernels": "portable", "skip_prefill": True}
    bundle = exported(llama, tmp_path / "out", tensor_parallelism_size=2, **options)
    block = "\n".join(placed_ir(bundle, "_outlined"))
    copied_bytes = re.findall(r"stream.async.(?:transfer|clone|slice) .*\{%(\w+)\}$", block, re.M)
    assert set(copied_bytes) == {f"c{72 * 4}"}
    assert block.count("stream.async.transfer") == 4


def test_a_large_module_has_few_globals_and_each_weight_once(llama, tmp_path, monkeypatch):
    def parameters(name):
        bundle = exported(llama, tmp_path / name, tensor_parallelism_size=2)
        types = bundle.manifest.devices[0].parameters
        return {name: math.prod(t.shape) for name, t in types.items() if name.startswith("blk.0")}

    loose = parameters("inlined")
    monkeypatch.setattr(paged_llm, "MOST_INLINED_BLOCKS", 0)
    joined = parameters("outlined")
    assert set(joined) == {"blk.0.arena:float16", "blk.0.arena:float32"}
    assert 0 <= sum(joined.values()) - sum(loose.values()) < 128 * len(loose)


@pytest.mark.slow
@pytest.mark.usefixtures("always_outlined")
@pytest.mark.parametrize("target", ["cpu", "gfx950"])
def test_stages_in_fp8_with_a_cache_of_codes_validate(llama, tmp_path, target):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    options = {"calibration": tmp_path / "text.txt", "quantize_kv": "fp8", "target": target}
    sizes = {"tensor_parallelism_size": 2, "pipeline_parallelism_size": 2}
    assert stl.build(llama, tmp_path / "out", **options, **sizes).passed
    if target != "cpu":
        kernels = Bundle(tmp_path / "out").manifest.compilation.machine_code
        assert {bool(c.matrix_instructions) for n, c in kernels.items() if "linear_fp8" in n} == {
            True
        }
