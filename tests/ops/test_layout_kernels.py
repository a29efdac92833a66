"""Every layout, through each form of product and the lookup, against its own `dequantize`."""

import re

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.targets import resolve_target
from sharktank_like.ops.kernels.cpu.integers import has_integer_product
from sharktank_like.ops.kernels.cpu.pairs import has_pair_instruction
from sharktank_like.types.layouts import GroupedLayout
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.quantizers import BlockQuantizer, NarrowQuantizer
from sharktank_like.validation.layer import run_layer
from tests.helpers.common import (
    FP8,
    compiled,
    error,
    exported,
    random_tokens,
    reference_logits,
    reference_model,
    slow_but,
    write_llama,
)
from tests.helpers.layouts import (
    DEPTH,
    LAYOUTS,
    QUICK,
    everything,
    leaves_in,
    products,
    random_tensor,
)

NAMES = slow_but(QUICK, LAYOUTS)
INTEGERS = [name for name in LAYOUTS if "fp8" not in name and "index" not in name]
QUICK_INTEGERS = ["int8 in groups of 32", "int4 in groups of 128", "int6 in supergroups"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("target", "rows"), [("cpu", 1), ("cpu", 21), ("gfx950", 3)])
def test_float_products_and_lookups(name, target, rows, caplog):
    torch.manual_seed(0)
    theta = stl.Theta(leaves_in(name) | {"router": torch.randn(3, DEPTH)})
    report = stl.validate_layer(
        everything,
        theta,
        torch.randn(rows, DEPTH),
        target=target,
        gpu_kernels=None if target == "cpu" else "portable",
    )
    assert report.passed, report
    assert "no kernel reads" not in caplog.text


@pytest.mark.parametrize("name", slow_but(QUICK_INTEGERS, INTEGERS))
@pytest.mark.parametrize(("target", "rows"), [("cpu", 9), ("cpu:x86-64-v3", 1)])
def test_integer_products(name, target, rows, tmp_path):
    torch.manual_seed(0)
    leaves = {"a": random_tensor(name, (45, DEPTH)), "b": random_tensor(name, (9, DEPTH), 1)}
    if not has_integer_product(resolve_target("cpu"), leaves["a"]):
        pytest.skip("integer products need x86")
    quantizer = (
        stl.DynamicScaledQuantizer(dtype=torch.int8) if "per channel" in name else BlockQuantizer()
    )
    theta, x = (
        stl.Theta(leaves | {"bias": torch.randn(9), "q": quantizer}),
        torch.randn(rows, DEPTH),
    )
    got = run_layer(products, theta, {"x": x}, None, tmp_path, tmp_path, target).tap("a")
    assert re.search("vpdpbusd|pmadd", (tmp_path / "layer.mlir").read_text())
    assert error(got, ops.quantize(x, quantizer) @ leaves["a"].dequantize().T) < 1e-5


@pytest.mark.parametrize("rows", slow_but([101], [1, 101]))
@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("cpu", BlockQuantizer),
        ("cpu:x86-64-v3", BlockQuantizer),
        ("cpu:x86-64-v3", NarrowQuantizer),
    ],
)
def test_integer_products_in_long_runs(target, kind, rows):
    """The rows fill more than one block, and one of them has only the largest codes."""
    torch.manual_seed(0)
    shapes = {"a": (45, 640), "b": (9, 640)}
    leaves = {key: random_tensor("int8 per channel", shape) for key, shape in shapes.items()}
    theta = stl.Theta(leaves | {"bias": torch.randn(9), "q": kind(128)})
    x = torch.randn(rows, 640)
    x[0] = 1
    report = stl.validate_layer(products, theta, x, target=target)
    assert max(check.error for check in report.checks) < 1e-5, report


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v3"])
def test_fp8_products_in_pairs_and_in_floats(target, rows):
    """This CPU multiplies in pairs if it can. The width is odd, and more than one slab."""
    torch.manual_seed(0)
    shapes = {"a": (45, 701), "b": (9, 701), "stack": (3, 40, 701), "table": (800, 70)}
    leaves = {key: random_tensor("fp8 per channel", shape) for key, shape in shapes.items()}
    leaves |= {"bias": torch.randn(9), "router": torch.randn(3, 701)}
    theta = stl.Theta(leaves | {"q": stl.DynamicScaledQuantizer(dtype=FP8)})
    report = stl.validate_layer(everything, theta, torch.randn(rows, 701), target=target)
    assert max(check.error for check in report.checks) < 1e-5, report


def test_export_records_the_rounding_and_exact_turns_it_off(tmp_path):
    source, tokens = write_llama(tmp_path / "m", num_hidden_layers=1), random_tokens(20)
    options = {"scheme": "int4", "kv_cache_dtype": "float32", "skip_decode": True}
    expected, errors = stl.LLM(stl.quantize(source, "int4")).logits(tokens), []
    for exact in (False, True):
        assert stl.build(source, tmp_path / "out", exact=exact, **options).passed
        assert len(Bundle(tmp_path / "out").manifest.rounded_inputs) == (0 if exact else 7)
        errors.append(error(stl.LLM(tmp_path / "out").logits(tokens), expected))
    assert errors[1] < 1e-5 < errors[0] < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_bfloat16_weights_take_bfloat16_inputs(dtype, tmp_path):
    if not has_pair_instruction(resolve_target("cpu")):
        pytest.skip("this needs Zen 4 or later")
    model = reference_model(write_llama(tmp_path / "m", torch.bfloat16, num_hidden_layers=1))
    model.to(dtype).save_pretrained(source := tmp_path / "converted")
    options, tokens = {"scheme": "none", "kv_cache_dtype": "float32"}, random_tokens(20)
    errors = []
    for exact in (False, True):
        assert stl.build(source, tmp_path / "out", exact=exact, **options).passed
        assert ("vdpbf16ps" in (tmp_path / "out/model.mlir").read_text()) != exact
        errors.append(
            error(stl.LLM(tmp_path / "out").logits(tokens), reference_logits(source, tokens))
        )
    assert errors[1] < 1e-5 < errors[0] < 0.01


def test_other_f16_weights_are_not_rounded(llama, tmp_path):
    bundle = exported(llama, tmp_path, target="cpu:znver4", skip_prefill=True)
    assert bundle.manifest.bfloat16_inputs == bundle.manifest.cpu_features == ()


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("name", ["fp8 per channel", "int8 in groups of 32"])
def test_the_widest_published_layer_fits_the_stack(name, rows):
    leaves = {"a": random_tensor(name, (33, 53248)), "b": random_tensor(name, (9, 53248), 1)}
    leaves |= {"bias": torch.randn(9)} | ({"q": BlockQuantizer()} if "int" in name else {})
    report = stl.validate_layer(products, stl.Theta(leaves), torch.randn(rows, 53248))
    assert report.passed, report


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_codes_do_not_overflow_16_bit_sums(bits):
    codes = torch.full((9, 64), 2**bits - 1, dtype=torch.uint8)
    planes = {"codes": codes if bits == 8 else pack_bits(codes, bits), "scale": torch.ones(9, 2)}
    weight = stl.PlanarQuantizedTensor((9, 64), GroupedLayout(bits, 32), planes)
    theta = stl.Theta({"a": weight, "b": weight, "bias": torch.zeros(9), "q": BlockQuantizer()})
    assert stl.validate_layer(products, theta, torch.tensor([[1.0], [-1.0]]).expand(2, 64)).passed


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["neoverse-n1", "znver4", "skylake-avx512", "x86-64-v2"])
def test_every_form_compiles_for_other_processors(processor, tmp_path):
    source = write_llama(tmp_path / "m", num_hidden_layers=1)
    dataset = stl.quantize(source, "int4", override={"attn_*": "int8", "ffn_down": "fp8"})
    bundle = compiled(dataset, tmp_path / "out", target=f"cpu:{processor}", bs_decode=(1, 8))
    has_integers = processor in ("znver4", "skylake-avx512")
    mlir = (bundle / "model.mlir").read_text()
    assert bool(re.search("vpdpbusd|pmadd", mlir)) == has_integers
    assert ("vdpbf16ps" in mlir) == (processor == "znver4")
