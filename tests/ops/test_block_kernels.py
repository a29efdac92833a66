"""Inputs that are rounded in blocks, and 4-bit floats, on the kernels of every backend."""

import itertools

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.ops.kernels.triton.chips import CHIPS
from sharktank_like.types.fp4 import MAGNITUDES
from sharktank_like.types.layouts import MXFP4Layout, NVFP4Layout
from sharktank_like.types.packing import pack_bits
from sharktank_like.types.quantizers import BlockQuantizer, MXFP4Quantizer, NVFP4Quantizer
from sharktank_like.validation.layer import run_layer
from tests.helpers.common import FP8, slow_but
from tests.helpers.kernels import every_code, linear, quantize
from tests.helpers.layouts import everything, random_tensor

QUANTIZERS = {
    "fp8": BlockQuantizer(128, dtype=FP8),
    "fp8 in 16s": BlockQuantizer(16, dtype=FP8),
    "int8 in 48s": BlockQuantizer(48),
    "int8 in 64s": BlockQuantizer(64),
    "mxfp4": MXFP4Quantizer(),
    "nvfp4": NVFP4Quantizer(scale=0.003),
}
BACKENDS = {"cpu": ("cpu", None), "portable": ("gfx950", "portable"), "triton": ("sm_90", "triton")}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def run(tmp_path):
    def compile_and_run(layer, leaves, x, target, kernels=None):
        theta = stl.Theta(leaves)
        return run_layer(layer, theta, {"x": x}, None, tmp_path, tmp_path, target, kernels).tap

    return compile_and_run


def uneven(rows, width):
    """Neighbouring blocks differ in size, so that one with another's scale shows."""
    sizes = 2 ** (torch.rand(rows, -(-width // 16)) * 6 - 4)
    return torch.randn(rows, width) * sizes.repeat_interleave(16, 1)[:, :width]


@pytest.mark.parametrize("backend", slow_but(["cpu"], BACKENDS))
@pytest.mark.parametrize("name", slow_but(["mxfp4", "nvfp4"], QUANTIZERS))
def test_blocks_round_as_in_torch_to_the_bit(run, name, backend):
    x, quantizer = uneven(70, 300), QUANTIZERS[name]
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x[0], x[1], x[2], x[3] = 0, x[1] * 1e-5, x[2] * 1e3, torch.cat([ties, -ties]).repeat(19)[:300]
    x[4, :64:32] = torch.tensor([7, 6.9999995])
    got = run(quantize, {"q": quantizer}, x, *BACKENDS[backend])("result")
    assert got.equal(ops.quantize(x, quantizer))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("layout", [MXFP4Layout(), NVFP4Layout()], ids=str)
def test_every_code_decodes_exactly_with_every_scale(run, layout, backend):
    dtype = layout.planes()["scale"].dtype
    scales = every_code(dtype)[27:227] if layout == MXFP4Layout() else every_code(dtype)
    codes = pack_bits(torch.arange(16).repeat(len(scales), 1), 4)
    planes = {"codes": codes, "scale": scales[:, None], "global_scale": torch.full((1, 1), 0.5)}
    planes = {key: planes[key] for key in layout.planes()}
    weight = stl.PlanarQuantizedTensor((len(scales), 16), layout, planes)
    got = run(linear, {"a.weight": weight}, torch.eye(16), *BACKENDS[backend])("a")
    values = torch.tensor([*MAGNITUDES, *(-size for size in MAGNITUDES)])
    assert got.equal(values[:, None] * scales.float() / (1 if layout == MXFP4Layout() else 2))


PAIRS = {  # weights, and how their inputs are rounded
    "fp8-block": ("fp8 in tiles", "fp8"),
    "mxfp4-w4a4": ("mxfp4", "mxfp4"),
    "nvfp4-w4a4": ("nvfp4", "nvfp4"),
    "fp8 per channel, inputs in blocks": ("fp8 per channel", "fp8"),
    "fp8 in tiles, small blocks": ("fp8 in tiles", "fp8 in 16s"),
    "int8 in odd blocks": ("int8 per channel", "int8 in 48s"),
    "int8 in blocks": ("int8 per channel", "int8 in 64s"),
    "int4 with int8 blocks": ("int4 in groups of 32", "int8 in 64s"),
    "mxfp4 with fp8 inputs": ("mxfp4", "fp8"),
    "mxfp4 with nvfp4 inputs": ("mxfp4", "nvfp4"),
}
SCHEMES = list(PAIRS)[:3]


def check_products(pair, rows, dtype, target, kernels=None, width=300):
    """Fused weights with a bias, a stack and a table. By default the last block is short."""
    layout, rounding = PAIRS[pair]
    shapes = {"a": (150, width), "b": (9, width), "stack": (3, 40, width), "table": (440, 70)}
    leaves = {key: random_tensor(layout, shape, len(key)) for key, shape in shapes.items()}
    leaves |= {"bias": torch.randn(9), "router": torch.randn(3, width), "q": QUANTIZERS[rounding]}
    x = uneven(rows, width).to(dtype)
    report = stl.validate_layer(
        everything, stl.Theta(leaves), x, target=target, gpu_kernels=kernels
    )
    assert report.passed, report


@pytest.mark.parametrize("rows", slow_but([21], [1, 21]))
@pytest.mark.parametrize("backend", slow_but(["cpu"], BACKENDS))
@pytest.mark.parametrize("pair", slow_but(["nvfp4-w4a4"], PAIRS))
def test_products_of_rounded_blocks_in_f32(pair, backend, rows):
    check_products(pair, rows, torch.float32, *BACKENDS[backend])


@pytest.mark.parametrize("rows", slow_but([70], [1, 3, 70]))
@pytest.mark.parametrize(
    "case",
    slow_but(
        [("fp8-block", "gfx942"), ("nvfp4-w4a4", "sm_100")], itertools.product(SCHEMES, CHIPS)
    ),
    ids="-".join,
)
def test_the_schemes_with_each_chips_instructions(case, rows):
    pair, target = case
    check_products(pair, rows, torch.bfloat16, target)
