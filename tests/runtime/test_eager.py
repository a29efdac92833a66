import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.quantization.rounding import round_weight
from sharktank_like.runtime.eager import decoded_if_it_fits
from sharktank_like.types.tensors import PrimitiveTensor


@pytest.mark.parametrize("shape", [(700, 3200), (3, 300, 2048)])
def test_a_weight_of_several_slabs_is_decoded_whole(shape):
    weight = round_weight(
        PrimitiveTensor(torch.randn(shape)), QuantizeOptions().scheme_named("fp8")
    )
    decoded = decoded_if_it_fits(stl.Theta({"weight": weight}))
    assert torch.equal(decoded.tensor("weight").dequantize(), weight.dequantize())


@pytest.mark.parametrize("rows", [(), (3,), (4,), (2, 5), (2, 2, 16), (65,)])
def test_a_product_has_torchs_values_and_layout_for_any_rows(rows):
    x, weight = torch.randn(*rows, 24), torch.randn(7, 24)
    got = ops.linear(x, stl.Theta({"weight": weight}).tensor("weight"))
    torch.testing.assert_close(got, torch.nn.functional.linear(x, weight), check_stride=True)
