"""Single ops, compiled, against their torch definitions."""

from dataclasses import dataclass

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.models.layers import Attention, FeedForward
from sharktank_like.models.scope import Scope
from sharktank_like.types.layouts import WHOLE, Layout, PlaneSpec, ScaledLayout
from sharktank_like.types.quantizers import CODE_TYPES
from sharktank_like.validation.layer import run_layer
from tests.helpers.common import FP8, error
from tests.helpers.kernels import every_code, linear, quantize

PER_TOKEN = stl.DynamicScaledQuantizer(dtype=FP8)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path):
    """Compiles `layer`, and returns a function from the name of a tap to its value."""

    def compile_and_run(layer, leaves, x):
        return run_layer(layer, stl.Theta(leaves), {"x": x}, None, tmp_path, tmp_path).tap

    return compile_and_run


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_every_code_and_tie_rounds_as_in_torch(run, dtype):
    values = every_code(dtype).float().sort().values
    ties = (values[1:] + values[:-1]) / 2
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    x = torch.cat([values, ties, *near, torch.tensor([464, 465, 1e4, -1e4, 1e30, 1e-30])])[None]
    quantizer = stl.StaticScaledQuantizer(scale=1, dtype=dtype)
    assert run(quantize, {"q": quantizer}, x)("result").equal(ops.quantize(x, quantizer))


@pytest.mark.parametrize("dtype", [t for t in CODE_TYPES if t.is_floating_point])
def test_the_product_of_any_two_codes_is_exact(run, dtype):
    values, quantizer = every_code(dtype).float(), stl.StaticScaledQuantizer(scale=1, dtype=dtype)
    leaves = {"a.weight": quantizer.quantize(values[:, None]), "a.q_input": quantizer}
    assert run(linear, leaves, values[:, None])("result").equal(values.outer(values))


def test_large_inputs_saturate_and_nan_stays(run):
    x = torch.tensor([[448, 464, 465, 1e4, -1e4, torch.nan]])
    quantizer = stl.StaticScaledQuantizer(scale=1, dtype=FP8)
    for y in (run(quantize, {"q": quantizer}, x)("result"), ops.quantize(x, quantizer)):
        assert y[0, :5].tolist() == [448, 448, 448, 448, -448]
        assert y[0, 5].isnan()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, torch.float32), ({}, torch.float16), ({"per": "tensor", "amax_bound": 3}, torch.float32)],
)
def test_dynamic_scales_match_to_the_bit(run, options, dtype):
    x = torch.randn(2000, 75) * torch.rand(2000, 1) * 10
    x[0], x[1] = 0, x[1] / x[1].abs().max() * 1e-3
    quantizer = stl.DynamicScaledQuantizer(dtype=FP8, **options)
    got = run(quantize, {"q": quantizer}, x.to(dtype))("result")
    assert got.equal(ops.quantize(x.to(dtype), quantizer))
    assert not got[0].any()


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_every_weight_code_decodes_exactly(run, dtype):
    codes = every_code(dtype)[:, None]
    planes = {"codes": codes, "scale": torch.ones(1, 1)}
    weight = stl.PlanarQuantizedTensor(codes.shape, ScaledLayout((WHOLE, WHOLE)), planes)
    assert run(linear, {"a.weight": weight}, torch.ones(1, 1))("a").equal(codes.float().T)


def test_gelu_matches_torch_at_every_size(run):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([1e-20, -1e-20, 1e30, -1e30])])
    x = torch.cat([x, torch.tensor([torch.nan])])[None]
    got = run(lambda x, theta, step: ops.activate(x, None, "gelu"), {}, x)("result")
    expected = torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 7, 139])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, FP8])
def test_products_of_any_width(run, dtype, rows):
    x, weight, bias = torch.randn(rows, 75), torch.randn(45, 75), torch.randn(45)
    stored = PER_TOKEN.quantize(weight) if dtype == FP8 else stl.PrimitiveTensor(weight.to(dtype))
    got = run(linear, {"a.weight": stored, "a.bias": bias}, x)("a")
    assert error(got, torch.nn.functional.linear(x, stored.dequantize(), bias)) < 1e-6


@pytest.mark.parametrize("leading", [(32, 23), (5,), (2, 3, 4)])
def test_a_quantized_layer_keeps_the_leading_shape(run, leading):
    x, weight = torch.randn(40, *leading).movedim(0, -1), PER_TOKEN.quantize(torch.randn(9, 40))
    assert not x.is_contiguous()
    eager = ops.linear(x, weight, quantizer=PER_TOKEN)
    assert eager.shape == (*leading, 9)
    assert error(run(linear, {"a.weight": weight, "a.q_input": PER_TOKEN}, x)("a"), eager) < 1e-6


def test_fused_projections_keep_their_own_scales(run, tmp_path):
    x, leaves = torch.randn(3, 40), {"k.bias": torch.randn(10)}
    for name, rows, scale in (("q", 40, 0.01), ("k", 10, 1), ("v", 10, 100)):
        quantizer = stl.StaticScaledQuantizer(scale=scale, dtype=FP8)
        leaves[f"{name}.weight"] = quantizer.quantize(torch.randn(rows, 40) * scale * 50)
    tap = run(lambda x, theta, step: Scope(theta, step).linear(x, "q", "k", "v")[2], leaves, x)
    assert "q.weight+k.weight+v.weight" in (tmp_path / "layer.mlir").read_text()
    for name in "qkv":
        separate = x @ leaves[f"{name}.weight"].dequantize().T + leaves.get(f"{name}.bias", 0)
        assert error(tap(name), separate) < 1e-6


def random_theta(layer, width, dtype=torch.float32):
    nodes = layer.nodes(width).items()
    return {
        f"{n}.weight": (torch.randn(s.outputs, s.inputs) / s.inputs**0.5).to(dtype)
        for n, s in nodes
    }


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu"])
def test_activations(activation):
    layer = FeedForward(50, activation)
    leaves = random_theta(layer, 20) | {"ffn_down.premul_input": torch.rand(50)}
    report = stl.validate_layer(layer, stl.Theta(leaves), torch.randn(9, 20) * 4)
    assert report.passed, report


@pytest.mark.parametrize(("heads", "length"), [((2, 1, 100), 70), ((16, 1, 8), 1), ((3, 3, 2), 33)])
def test_attention(heads, length):
    layer = Attention(*heads)
    report = stl.validate_layer(
        layer, stl.Theta(random_theta(layer, 24)), torch.randn(2, length, 24)
    )
    assert report.passed, report


def test_rotary_is_accurate_far_into_a_context():
    layer = Attention(1, 1, 16)
    report = stl.validate_layer(layer, stl.Theta(random_theta(layer, 8)), torch.randn(1, 4096, 8))
    assert max(check.error for check in report.checks if check.result == "rotary_q") < 2e-6


def test_f16_attention_with_large_scores_stays_finite():
    layer = Attention(1, 1, 64)
    leaves = random_theta(layer, 8, torch.float16)
    for name in ("attn_q", "attn_k"):
        leaves |= {f"{name}.weight": torch.zeros(64, 8), f"{name}.bias": torch.full([64], 40.0)}
    report = stl.validate_layer(layer, stl.Theta(leaves), torch.randn(1, 40, 8).half())
    assert report.passed, report


def test_top_k_prefers_the_first_of_equals(run):
    x = torch.randint(-9, 0, (3, 50)).float()
    tap = run(lambda x, theta, step: step.tap("indices", ops.top_k(x, 7)[1]), {}, x)
    assert tap("indices").equal(ops.top_k(x, 7)[1])


@dataclass(frozen=True)
class PowersOfTwo(Layout, kind="test-powers-of-two"):
    def planes(self):
        return {"exponents": PlaneSpec((1, 1)), "signs": PlaneSpec((1, WHOLE))}

    def dequantize(self, planes):
        return planes["signs"] * 2.0 ** planes["exponents"].float()


def test_a_users_layout_saves_and_exports_with_a_notice(tmp_path, caplog):
    planes = {"exponents": torch.randint(-4, 4, (6, 8)).char(), "signs": torch.randn(6, 1).sign()}
    theta = stl.Theta({"a.weight": stl.PlanarQuantizedTensor((6, 8), PowersOfTwo(), planes)})
    stl.Dataset({}, theta).save(tmp_path / "d.irpa")
    assert stl.validate_layer(
        linear, stl.load(tmp_path / "d.irpa").root_theta, torch.randn(2, 8)
    ).passed
    assert "lowered from its torch definition, and slow: a.weight" in caplog.text


def test_a_users_kernel_wins_by_priority_and_a_tie_is_refused(run, monkeypatch):
    def double(x, theta, step):
        return ops.add(x, x)

    monkeypatch.setattr(ops.add, "kernels", list(ops.add.kernels))
    ops.add.kernel("cpu", "only_the_first", priority=1)(
        lambda trace, x, y: ops.activate(x, y, "relu")
    )
    assert run(double, {}, torch.full((1, 4), 3.0))("result").tolist() == [[9] * 4]
    ops.add.kernel("cpu", "rival", priority=1)(lambda trace, x, y: x)
    with pytest.raises(stl.InputError, match="only_the_first and rival both accept"):
        run(double, {}, torch.ones(1, 4))


def test_a_tensors_name_stays_text_in_mlir(run):
    name = 'a" : i1 } // é\n\\'
    tap = run(
        lambda x, theta, step: ops.linear(x, theta.tensor(name)),
        {name: torch.eye(2)},
        torch.ones(1, 2),
    )
    assert tap("result").tolist() == [[1, 1]]
