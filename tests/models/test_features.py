"""The decoder's features, one layer at a time: compiled against eager."""

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Rotary
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch, LayerCache, PageGeometry
from sharktank_like.validation.layer import run_layer
from tests.helpers.blocks import BLOCKS, WIDTH
from tests.helpers.families import random_theta


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks(name):
    block = BLOCKS[name]
    theta = random_theta(block.nodes(WIDTH))
    report = stl.validate_layer(block, theta, torch.randn(2, 100, WIDTH) + 1)
    assert report.passed, report


@pytest.mark.parametrize("reach", [{"window": 20}, {"chunk": 50}])
def test_keys_that_are_out_of_reach_are_not_read(reach, tmp_path):
    def layer(q, theta, step):
        return ops.paged_attention(q, step.cache, step.batch, 0.3, **reach)

    q, geometry = torch.randn(1, 1, 16), PageGeometry(1, 1, 8, 32)
    batch = Batch(torch.tensor([69]), torch.tensor([70]), torch.tensor([[1, 2, 3]]))
    cache = LayerCache(torch.randn(4, geometry.page_elements), geometry, 0)
    keys, values = (part[1:].flatten(0, 2)[50:70].clone() for part in cache.keys_and_values())
    expected = ((q.view(2, 8) @ keys.T * 0.3).softmax(-1) @ values).view(q.shape)
    for part in cache.keys_and_values():
        part[1], part[2, : 50 - 32] = torch.nan, torch.nan
    arguments = {"x": q, **batch._asdict(), "cache": cache.pages}
    compiled = run_layer(layer, stl.Theta({}), arguments, geometry, tmp_path, tmp_path)
    torch.testing.assert_close(compiled.tap("result"), expected)
    torch.testing.assert_close(layer(q, None, Step(batch, cache)), expected)


def test_routing_prefers_the_first_of_equals(tmp_path):
    def layer(logits, theta, step):
        for weighting in ("softmax_of_chosen", "softmax_of_all", "sigmoid"):
            weights, experts = ops.route(logits, 3, weighting)
            step.tap(f"{weighting}.experts", experts)
            copies = step.tap(f"{weighting}.copies", ops.spread(logits, 3, weights))
            step.tap(f"{weighting}.sum", ops.mix(copies))
            mixed = step.tap(f"{weighting}.mixed", ops.mix(ops.spread(logits, 3), weights))
        return mixed

    logits = torch.randint(-9, 4, (2, 5, 37)).float()
    logits[0, 0] = 200
    compiled = run_layer(layer, stl.Theta({}), {"x": logits}, None, tmp_path, tmp_path)
    assert compiled.tap("sigmoid.experts")[0, 0].tolist() == [0, 1, 2]

    def compare(name, eager):
        torch.testing.assert_close(compiled.tap(name), eager)
        return eager

    layer(logits, None, Step(tap=compare))


def test_every_product_has_one_declared_input():
    mixture = MoE(FeedForward(10), 4, 2, shared=FeedForward(12))
    block = Block(Attention(2, 1, 8), mixture, residual="parallel_one_norm")
    inputs = {shared.tap: shared for shared in block.inputs()}
    readers = [reader for shared in inputs.values() for reader in shared.readers]
    assert sorted(readers) == sorted(set(block.nodes(WIDTH)) - {"attn_norm"})
    assert inputs["ffn_spread"].producer == inputs["attn_norm"].producer == "attn_norm"
    assert {"attn_q", "ffn_gate_inp", "ffn_up_shexp"} < set(inputs["attn_norm"].readers)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Attention(2, 1, 8, window=0), "window must be at least 1"),
        (lambda: Attention(2, 1, 8, slopes=(1.0,)), "1 ALiBi slopes do not fit 2 heads"),
        (lambda: Attention(2, 1, 8, Rotary(width=10)), "a head's 8 channels, not 10"),
        (lambda: MoE(FeedForward(8), 2, 3), "cannot choose 3 of 2 experts"),
    ],
)
def test_an_impossible_layer_is_refused(make, message):
    with pytest.raises(stl.InputError, match=message):
        make()
