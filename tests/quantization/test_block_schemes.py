"""The schemes that scale in blocks: on every family, on torch modules, and split between ranks."""

import pytest
import torch
from torch import nn

import sharktank_like as stl
from sharktank_like.bundle.scheme_catalog import SCHEMES
from sharktank_like.quantization.rounding import round_weight
from tests.helpers import families
from tests.helpers.calibrating import IN_BLOCKS, logits, write_samples
from tests.helpers.common import apart, error, randomize, slow_but, write_llama
from tests.helpers.quantized import SMALL_LLAMA

WEIGHT_ERRORS = {"fp8": 0.035, "mxfp4": 0.15, "nvfp4": 0.12}
"""Normally distributed weights come to 0.027, 0.113 and 0.095."""


def quantized(source, scheme, folder):
    return stl.quantize(source, scheme, **write_samples(folder) if scheme == "nvfp4-w4a4" else {})


@pytest.mark.parametrize("name", slow_but(["mixtral"], families.ONE_OF_EACH))
def test_every_product_is_rounded_and_saved(name, tmp_path):
    source = stl.load(families.write(name, tmp_path / "family"))
    nodes = stl.quantize(source, "fp8").root_theta.flatten()
    nodes = [key.removesuffix(".q_input") for key in nodes if key.endswith(".q_input")]
    for scheme in IN_BLOCKS:
        made = quantized(source, scheme, tmp_path)
        made.save(tmp_path / "model.irpa")
        saved = stl.load(tmp_path / "model.irpa")
        assert logits(saved).equal(logits(made))
        for node in nodes:
            got, exact = (d.root_theta.tensor(node, "weight").dequantize() for d in (saved, source))
            assert 0.01 < error(got, exact) < WEIGHT_ERRORS[scheme.partition("-")[0]], node
            assert (f"{node}.q_input" in saved.root_theta) == ("-" in scheme)


@pytest.mark.parametrize("shape", [(300, 200), (3, 150, 200)], ids=str)
@pytest.mark.parametrize("scheme", ["fp8-block", "mxfp4", "nvfp4"])
def test_slabs_do_not_change_a_weight(scheme, shape, monkeypatch):
    torch.manual_seed(0)
    weight = stl.PrimitiveTensor(torch.randn(shape) * torch.rand(*shape[:-1], 1))
    whole = round_weight(weight, SCHEMES[scheme]).dequantize()
    monkeypatch.setattr("sharktank_like.types.tensors._SLAB_ELEMENTS", 200 * 7)
    assert round_weight(weight, SCHEMES[scheme]).dequantize().equal(whole)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "b200"])
@pytest.mark.parametrize("scheme", IN_BLOCKS)
def test_two_ranks_validate_against_the_whole_model(scheme, target, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384}
    dataset = quantized(write_llama(tmp_path / "m", **SMALL_LLAMA | sizes), scheme, tmp_path)
    options = {"tensor_parallelism_size": 2, "target": target}
    assert stl.build(dataset, tmp_path / "out", **options).passed


def test_a_cut_inside_a_block_of_inputs_is_refused(llama, tmp_path):
    with pytest.raises(stl.InputError, match=r"attn_output.q_input rounds blocks of 128 .* 36 "):
        stl.export_bundle(llama, tmp_path / "out", scheme="fp8-block", tensor_parallelism_size=2)


@pytest.mark.slow
def test_a_cut_may_divide_the_blocks_of_a_weight(llama, tmp_path):
    assert stl.build(llama, tmp_path / "out", scheme="nvfp4", tensor_parallelism_size=2).passed


@pytest.mark.slow
@pytest.mark.parametrize("width", [128, 96])
def test_a_module_is_split_only_between_blocks(width, tmp_path):
    model = randomize(nn.Sequential(nn.Linear(40, width), nn.ReLU(), nn.Linear(width, 8)))
    model, x = stl.quantize_module(model, "mxfp4-w4a4"), torch.randn(5, 40)
    options = {
        "tensor_parallelism_size": 2,
        "tensor_parallel_plan": {"0": "colwise", "2": "rowwise"},
    }
    if width == 96:
        with pytest.raises(stl.InputError, match="at channel 48 divides one"):
            stl.build_module(model, (x,), tmp_path / "out", **options)
    else:
        assert stl.build_module(model, (x,), tmp_path / "out", **options).passed
        assert error(stl.CompiledModule(tmp_path / "out")(x), model(x)) < 1e-5


@pytest.mark.slow
@pytest.mark.usefixtures("vulkan")
def test_they_run_on_vulkan(one_block, tmp_path):
    flags = ["--scheme=nvfp4", "--override=attn_*=mxfp4-w4a4", "--override=ffn_down=fp8-block"]
    assert "It ran on" in apart(
        "-m", "tools.build", one_block, "-o", tmp_path / "out", "--target=vulkan", *flags
    )
