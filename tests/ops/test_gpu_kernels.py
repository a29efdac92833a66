"""Every feature's numbers, on Triton's kernels and on the portable ones, both run on this CPU."""

import itertools

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Rotary
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.models.step import Step
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.kernels.triton.chips import CHIPS
from sharktank_like.ops.paging import Batch, LayerCache, PageGeometry
from sharktank_like.types.layouts import WHOLE, ScaledLayout
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.validation.layer import run_layer
from sharktank_like.validation.tolerances import unwritten_cache
from tests.helpers.blocks import BLOCKS, WIDTH
from tests.helpers.common import FP8, error, slow_but
from tests.helpers.families import random_theta
from tests.helpers.kernels import every_code, linear, quantize
from tests.helpers.layouts import DEPTH, LAYOUTS, QUICK, everything, leaves_in

KINDS = ["triton", "portable"]
EXPERT = FeedForward(20)
FEATURES = BLOCKS | {
    "sigmoid routing, a shared expert": Block(
        Attention(2, 2, 8),
        MoE(EXPERT, 5, 2, "sigmoid", weighs_inputs=True, shared=FeedForward(12, "gelu_tanh")),
        residual="parallel_one_norm",
    ),
    "softmax of all experts": Block(Attention(2, 1, 8), MoE(EXPERT, 7, 3, "softmax_of_all")),
    "softmax of chosen experts": Block(Attention(2, 1, 8), MoE(FeedForward(20, "relu"), 4, 2)),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path):
    def compile_and_run(layer, leaves, x, kernels, target="sm_90", geometry=None, **others):
        theta, arguments = stl.Theta(leaves), {"x": x, **others}
        return run_layer(layer, theta, arguments, geometry, tmp_path, tmp_path, target, kernels).tap

    return compile_and_run


def in_fp8(theta):
    quantizer, leaves = stl.DynamicScaledQuantizer(dtype=FP8), theta.flatten()
    for name, leaf in theta.flatten().items():
        if name.endswith("weight") and len(leaf.shape) > 1 and "gate_inp" not in name:
            leaves[name] = quantizer.quantize(leaf.dequantize())
            leaves[name.replace("weight", "q_input")] = quantizer
    return stl.Theta(leaves)


@pytest.mark.parametrize("kernels", KINDS)
@pytest.mark.parametrize("name", FEATURES)
def test_features_in_f32(name, kernels):
    block, x = FEATURES[name], torch.randn(2, 96, WIDTH) + 1
    theta = random_theta(block.nodes(WIDTH))
    report = stl.validate_layer(block, theta, x, target="sm_90", gpu_kernels=kernels)
    assert report.passed, report
    assert ("Triton's interpreter" in str(report)) == (kernels == "triton")


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("target", slow_but(["gfx942"], CHIPS))
@pytest.mark.parametrize("name", FEATURES)
def test_features_in_fp8_with_each_chips_tiles(name, target, tokens):
    block, x = FEATURES[name], torch.randn(1, tokens, WIDTH).bfloat16()
    report = stl.validate_layer(block, in_fp8(random_theta(block.nodes(WIDTH))), x, target=target)
    assert report.passed, report


REACHES = {
    "all": {},
    "window": {"window": 150},
    "chunk": {"chunk": 200},
    "ALiBi": {"slopes": alibi_slopes(6)},
    "temperature": {"temperature": Temperature(0.4, 9)},
}


@pytest.mark.parametrize("kernels", slow_but(["triton"], KINDS))
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize(
    ("reach", "codes", "target"),
    [
        ("all", None, "sm_90"),
        ("window", FP8, "sm_89"),
        ("chunk", FP8, "gfx942"),
        ("ALiBi", torch.int8, "gfx950"),
        ("temperature", FP8, "sm_80"),
    ],
)
def test_attention_over_a_long_history(run, reach, codes, target, tokens, kernels):
    """Three sequences on shuffled pages: a long one, a short one, and a row that is not in use."""
    geometry, scales = PageGeometry(2, 2, 20, 16), torch.tensor([0.03, 0.05])
    leaves = {
        n: stl.StaticScaledQuantizer(scale=scales * (1 + i), dtype=codes)
        for i, n in enumerate("kv" if codes else "")
    }

    def layer(x, theta, step):
        quantizers = tuple(theta.tensor(name) for name in leaves)
        cache = LayerCache(step.cache.pages, geometry, 1, quantizers)
        return ops.paged_attention(x, cache, step.batch, 0.3, **REACHES[reach])

    starts, table = torch.tensor([530, 3, 0]), 1 + torch.randperm(120).view(3, 40)
    batch = Batch(starts, starts + torch.tensor([tokens, -(-tokens // 2), 0]), table)
    pages = unwritten_cache((121, geometry.page_elements), codes or torch.float16)
    cache = LayerCache(pages, geometry, 1, tuple(leaves.values()))
    ops.cache_write(*torch.randn(2, 3, 600, 40), cache, batch._replace(start_positions=starts * 0))
    q = torch.randn(3, tokens, 120).half()
    expected = layer(q, stl.Theta(leaves), Step(batch, cache))
    if target == "gfx942":
        pages = (pages.float() / 2).to(torch.float8_e4m3fnuz)
    got = run(layer, leaves, q, kernels, target, geometry, **batch._asdict(), cache=pages)("result")
    assert error(got, expected) < 1e-3
    assert not got[2].any()


@pytest.mark.parametrize("reach", [{"window": 20}, {"chunk": 50}])
def test_keys_that_are_out_of_reach_may_be_anything(run, reach):
    def layer(q, theta, step):
        return ops.paged_attention(q, step.cache, step.batch, 0.3, **reach)

    q, geometry = torch.randn(1, 1, 16), PageGeometry(1, 1, 8, 32)
    batch = Batch(torch.tensor([69]), torch.tensor([70]), torch.tensor([[10**9, 2, 3]]))
    cache = LayerCache(torch.randn(4, geometry.page_elements), geometry, 0)
    for part in cache.keys_and_values():
        part[:2], part[2, : 50 - 32], part[3, 70 - 64 :] = torch.nan, torch.nan, torch.nan
    got = run(layer, {}, q, "triton", "sm_90", geometry, **batch._asdict(), cache=cache.pages)
    torch.testing.assert_close(got("result"), layer(q, None, Step(batch, cache)))


@pytest.mark.parametrize("name", slow_but(QUICK, LAYOUTS))
@pytest.mark.parametrize("rows", [1, 3, 70])
def test_every_layout_in_each_form_of_product(name, rows, caplog):
    theta = stl.Theta(leaves_in(name) | {"router": torch.randn(3, DEPTH)})
    report = stl.validate_layer(everything, theta, torch.randn(rows, DEPTH), target="sm_90")
    assert report.passed, report
    assert "no kernel reads" not in caplog.text


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize(
    "quantizer",
    [
        stl.DynamicScaledQuantizer(dtype=torch.int8),
        stl.DynamicScaledQuantizer(dtype=FP8, per="tensor", amax_bound=3),
        stl.StaticScaledQuantizer(scale=0.01, dtype=torch.float8_e5m2),
    ],
    ids=lambda quantizer: quantizer.describe(),
)
def test_rounded_inputs_of_int8_weights(quantizer, rows):
    leaves = leaves_in("int8 per channel") | {"router": torch.randn(3, DEPTH), "q": quantizer}
    report = stl.validate_layer(
        everything, stl.Theta(leaves), torch.randn(rows, DEPTH), target="sm_80"
    )
    assert max(check.error for check in report.checks) < 1e-5, report


@pytest.mark.parametrize(
    ("target", "kernels"),
    [*itertools.product(["gfx950", "gfx942", "sm_80"], KINDS), ("vulkan", "portable")],
)
def test_every_form_of_the_fp8_product_is_exact(target, kernels):
    codes = every_code(FP8)
    weight = stl.StaticScaledQuantizer(scale=1, dtype=FP8).quantize(codes.float()[:, None])
    leaves = {"a.weight": weight, "a.q_input": stl.StaticScaledQuantizer(scale=1, dtype=FP8)}
    x = torch.cat([codes.float(), torch.tensor([464, 465, 1e4, -1e4])])[:, None]
    report = stl.validate_layer(linear, stl.Theta(leaves), x, target=target, gpu_kernels=kernels)
    assert max(check.error for check in report.checks) == 0


@pytest.mark.parametrize("dtype", [*CODE_TYPES, torch.uint8])
def test_every_weight_code_decodes_exactly(run, dtype):
    values, planes = every_code(dtype).float(), {"scale": torch.ones(1, 1)}
    planes["codes"] = every_code(dtype)[:, None]
    weight = stl.PlanarQuantizedTensor((len(values), 1), ScaledLayout((WHOLE, WHOLE)), planes)
    assert run(linear, {"a.weight": weight}, torch.ones(1, 1), "triton", "sm_80")("a").equal(
        values[None]
    )


@pytest.mark.parametrize("kernels", KINDS)
@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_every_code_and_tie_rounds_as_in_torch(run, dtype, kernels):
    values = every_code(dtype).float().sort().values
    ties = (values[1:] + values[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    x = torch.cat([values, ties, *near, torch.tensor([464, 465, 1e4, -1e4, 1e30, 1e-30])])[None]
    quantizer = stl.StaticScaledQuantizer(scale=1, dtype=dtype)
    assert run(quantize, {"q": quantizer}, x, kernels)("result").equal(ops.quantize(x, quantizer))


@pytest.mark.parametrize("shape", [(300, 75), (2, 9000)])
def test_dynamic_scales_match_to_the_bit(run, shape):
    x = torch.randn(shape) * torch.rand(shape[0], 1) * 10
    x[0], x[1] = 0, x[1] / x[1].abs().max() * 1e-3
    quantizer = stl.DynamicScaledQuantizer(dtype=FP8)
    got = run(quantize, {"q": quantizer}, x.half(), "triton")("result")
    assert got.equal(ops.quantize(x.half(), quantizer))


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_nan_survives_an_fp8_product(run, target):
    quantizer, x = stl.StaticScaledQuantizer(scale=1, dtype=FP8), torch.ones(2, 4)
    leaves, x[0, 1] = (
        {"a.weight": quantizer.quantize(torch.ones(3, 4)), "a.q_input": quantizer},
        torch.nan,
    )
    got = run(linear, leaves, x, "triton", target)("a")
    assert got[0].isnan().all()
    assert got[1].tolist() == [4, 4, 4]


@pytest.mark.parametrize("kernels", KINDS)
def test_f16_attention_with_large_scores_stays_finite(kernels):
    layer = Attention(1, 1, 64)
    leaves = random_theta(layer.nodes(8)).flatten()
    for name in ("attn_q", "attn_k"):
        leaves |= {f"{name}.weight": torch.zeros(64, 8), f"{name}.bias": torch.full([64], 40.0)}
    x = torch.randn(1, 32, 8).half()
    assert stl.validate_layer(
        layer, stl.Theta(leaves), x, target="sm_80", gpu_kernels=kernels
    ).passed


def test_rotary_is_accurate_far_into_a_context(run):
    def layer(x, theta, step):
        return ops.rotary(x, step.batch, Rotary(500000).frequencies(16), 16)

    x, geometry = torch.randn(1, 64, 32), PageGeometry(1, 1, 16, 32)
    batch = Batch(torch.tensor([1_000_000]), torch.tensor([1_000_064]), torch.tensor([[1]]))
    cache = torch.zeros(2, geometry.page_elements)
    got = run(layer, {}, x, "triton", "sm_90", geometry, **batch._asdict(), cache=cache)
    assert error(got("result"), layer(x, None, Step(batch))) < 1e-6


@pytest.mark.parametrize("kernels", KINDS)
def test_top_k_prefers_the_first_of_equals_and_hides_nothing(run, kernels):
    def layer(x, theta, step):
        values, indices = ops.top_k(x, 3)
        step.tap("indices", indices)
        return values

    x = torch.randint(-9, 1, (4, 9000)).float()
    x[1, 8999], x[2, 5000], x[3, 4500] = 5, torch.inf, torch.nan
    tap = run(layer, {}, x, kernels)
    assert tap("indices")[:3].equal(ops.top_k(x, 3)[1][:3])
    assert tap("result")[:3].equal(ops.top_k(x, 3)[0][:3])
    assert tap("result")[3, 0].isnan()


def test_a_step_that_a_fused_kernel_passed_can_still_be_read(run):
    def layer(x, theta, step):
        gate, up = ops.fused_linear(x, [theta.tensor("a"), theta.tensor("b")], [None, None])
        return ops.add(ops.add(ops.activate(gate, up, "silu"), up), gate)

    x, leaves = torch.randn(5, 8), {"a": torch.randn(6, 8), "b": torch.randn(6, 8)}
    assert (
        error(run(layer, leaves, x, "triton")("result"), layer(x, stl.Theta(leaves), None)) < 1e-6
    )


def test_a_users_portable_kernel_runs_among_tritons(monkeypatch):
    used = []
    (activate,) = (kernel.emit for kernel in ops.activate.kernels if kernel.backend == "gpu")
    monkeypatch.setattr(ops.activate, "kernels", list(ops.activate.kernels))
    ops.activate.kernel("gpu", "mine", priority=1)(lambda *a: used.append(1) or activate(*a))
    layer = FeedForward(50)
    report = stl.validate_layer(
        layer, random_theta(layer.nodes(WIDTH)), torch.randn(3, WIDTH), target="sm_90"
    )
    assert report.passed, report
    assert used
