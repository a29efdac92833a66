"""States, latents, pools of pages and newer routers: compiled against eager, on every backend."""

from dataclasses import replace

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.models.decoder import Model
from sharktank_like.models.delta import DeltaRule
from sharktank_like.models.layers import Attention, FeedForward, MoE
from sharktank_like.ops.experts import Groups
from sharktank_like.sharding.ranks import split_model
from tests.helpers.blocks import DECODERS, NEWER_BLOCKS, WIDTH, dataset_of, stable_theta
from tests.helpers.common import error, random_tokens, slow_but

TOKENS = random_tokens(70)
BACKENDS = {
    "cpu": {},
    "triton": {"target": "sm_90"},
    "portable": {"target": "sm_90", "gpu_kernels": "portable"},
}
LAYOUTS = {
    "one device": {"bs_prefill": 2, "bs_decode": 2},
    "three ranks": {"tensor_parallelism_size": 3},
    "whole experts": {"tensor_parallelism_size": 2, "expert_parallel": True},
    "two stages": {"pipeline_parallelism_size": 2},
}


@pytest.mark.parametrize("backend", slow_but(["triton"], BACKENDS))
@pytest.mark.parametrize("name", NEWER_BLOCKS)
def test_blocks(name, backend):
    block, theta = NEWER_BLOCKS[name], stable_theta(NEWER_BLOCKS[name].nodes(WIDTH))
    report = stl.validate_layer(block, theta, torch.randn(2, 37, WIDTH), **BACKENDS[backend])
    assert report.passed, report


@pytest.mark.parametrize("layout", slow_but(["one device"], LAYOUTS))
@pytest.mark.parametrize("name", slow_but(["state and latent"], DECODERS))
def test_a_decoder_on_a_cpu(name, layout, tmp_path):
    dataset, out = dataset_of(name), tmp_path / "out"
    stl.build(dataset, out, scheme="none", kv_cache_dtype="float32", **LAYOUTS[layout])
    ours, eager = stl.LLM(out), stl.LLM(dataset)
    assert error(ours.logits(TOKENS), eager.logits(TOKENS)) < 1e-4
    prompts, options = [TOKENS[:2], TOKENS[:45]], {"max_new_tokens": 60, "ignore_eos": True}
    assert ours.generate(prompts, **options) == eager.generate(prompts, **options)
    assert stl.validate_bundle(out, self_check=True).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kernels", "ranks"),
    [
        ("h100", "triton", 1),
        ("mi300x", "triton", 2),
        ("mi300x", "portable", 1),
        ("vulkan", None, 1),
    ],
)
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_on_a_gpu(name, target, kernels, ranks, tmp_path):
    options = {"gpu_kernels": kernels, "tensor_parallelism_size": ranks, "bs_decode": 2}
    options["expert_parallel"] = ranks > 1
    assert stl.build(dataset_of(name), tmp_path / "out", target=target, **options).passed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "mi300x"])
@pytest.mark.parametrize("name", DECODERS)
def test_a_quantized_cache(name, target, tmp_path):
    (tmp_path / "ids.jsonl").write_text(f'{{"input_ids": {TOKENS}}}')
    options = {"quantize_kv": "fp8", "calibration": tmp_path / "ids.jsonl", "target": target}
    assert stl.build(dataset_of(name), tmp_path / "out", **options).passed


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_blocks_that_are_compiled_once(name, tmp_path, monkeypatch):
    monkeypatch.setattr("sharktank_like.export.paged_llm.MOST_INLINED_BLOCKS", 0)
    assert stl.build(dataset_of(name), tmp_path / "out", tensor_parallelism_size=2).passed


def test_the_cache_holds_the_latent_and_no_heads(tmp_path):
    stl.export_bundle(dataset_of("state and latent"), tmp_path / "out")
    cache, state = Bundle(tmp_path / "out").manifest.devices[0].caches
    assert (cache.piece.layers, cache.page_elements) == ((1,), 32 * (36 + 6))
    assert (state.piece.layers, state.page_elements) == ((0,), 3 * 3 * 36 + 6 * 8 * 10)


def test_each_rank_holds_some_whole_experts():
    model = Model.of(dataset_of("state and latent"))
    parts = [
        r.theta.tensor("blk.1.ffn_down_exps.weight") for r in split_model(model, 3, by_expert=True)
    ]
    whole = model.theta.tensor("blk.1.ffn_down_exps.weight").dequantize()
    assert torch.stack([part.dequantize() for part in parts]).flatten(0, 1).equal(whole)
    with pytest.raises(stl.InputError, match="tensor-parallelism-size above 1"):
        split_model(model, 1, by_expert=True)


def test_shared_keys_stay_in_one_stage(tmp_path):
    with pytest.raises(stl.InputError, match="more than 2, as blocks that share"):
        stl.export_bundle(
            dataset_of("window and shared keys"), tmp_path / "out", pipeline_parallelism_size=3
        )


SHARING = DECODERS["window and shared keys"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Attention(2, 1, 8, delta_rule=DeltaRule(8)), "rotary does not go with the delta"),
        (lambda: MoE(FeedForward(8), 6, 2, groups=Groups(4, 2, 1)), "6 experts do not make 4"),
        (lambda: MoE(FeedForward(8), 8, 3, groups=Groups(4, 1, 1)), "cannot choose 3 of 2"),
        (lambda: replace(SHARING, window_cache=False), "need the same KV heads"),
        (lambda: replace(SHARING, blocks=SHARING.blocks[1:]), "block 1 cannot share the keys"),
    ],
)
def test_an_impossible_model_is_refused(make, message):
    with pytest.raises(stl.InputError, match=message):
        make()
