"""MXFP4, NVFP4 and block fp8, read and written, against the packages that define them."""

import json

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.quantization import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sharktank_like as stl
from benchmarks.write_gguf import finish
from sharktank_like import ops
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.quantized import assemble
from sharktank_like.checkpoints.writing.compressed_folder import write_compressed_tensors
from sharktank_like.types.quantizers import BlockQuantizer, MXFP4Quantizer, NVFP4Quantizer
from tests.helpers import families
from tests.helpers.calibrating import write_samples
from tests.helpers.common import (
    FIXTURES,
    FP8,
    edited_copy,
    error,
    random_tokens,
    reference_model,
    write_llama,
)
from tests.helpers.quantized import (
    PROBE,
    SMALL_LLAMA,
    edited_fixture,
    preset,
    put,
    random_blocks,
    write_compressed,
)

PRESETS = {
    "mxfp4": "MXFP4A16",
    "mxfp4-w4a4": "MXFP4",
    "nvfp4": "NVFP4A16",
    "nvfp4-w4a4": "NVFP4",
    "fp8-block": "FP8_BLOCK",
}
ONE_ULP = 2**-23
"""compressed-tensors divides by its global scale, and we multiply by the reciprocal."""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    return write_llama(tmp_path_factory.mktemp("small"), **SMALL_LLAMA | sizes)


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def in_f32(folder, dataset):
    """compressed-tensors decodes 4-bit floats to bf16. This checks those, and puts ours in f32."""
    model, names = reference_model(folder), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    model.hf_quantizer.compressor.decompress_model(model)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            ours = dataset.root_theta.tensor(names.get_name(name, (".weight",))).dequantize()
            assert ours.bfloat16().equal(weight.bfloat16()), name
            weight.data = ours
    return model


@torch.no_grad()
def usual_distance(dataset, model):
    """That of nine tokens in ten. The odd one has an input at a tie, which rounds either way."""
    tokens = random_tokens(24)
    expected = model(torch.tensor([tokens])).logits[0]
    errors = (stl.LLM(dataset).logits(tokens) - expected).norm(dim=1) / expected.norm(dim=1)
    return errors.quantile(0.9, interpolation="lower")


def quantized(source, scheme, tmp_path, **options):
    return stl.quantize(
        source, scheme, **options, **write_samples(tmp_path) if scheme == "nvfp4-w4a4" else {}
    )


@pytest.mark.parametrize("scheme", ["mxfp4-w4a4", "nvfp4-w4a4", "fp8-block"])
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(scheme):
    torch.manual_seed(0)
    x = torch.randn(1, 50, 256) * 2 ** (torch.rand(50, 1) * 8 - 4)
    arguments = preset(PRESETS[scheme]).input_activations
    outer = generate_gparam(*x.aminmax()) if scheme == "nvfp4-w4a4" else None
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, outer)
    expected = fake_quantize(x, scale, zero, arguments, global_scale=outer)
    ours = MXFP4Quantizer() if scheme == "mxfp4-w4a4" else BlockQuantizer(128, dtype=FP8)
    got = ops.quantize(x, ours if outer is None else NVFP4Quantizer(scale=1 / outer))
    torch.testing.assert_close(got, expected, rtol=0 if outer is None else 2 * ONE_ULP, atol=0)


@pytest.mark.parametrize("scheme", PRESETS)
def test_what_compressed_tensors_writes_is_read_and_is_what_our_scheme_gives(
    scheme, small, tmp_path
):
    folder = write_compressed(small, tmp_path / "theirs", {"group": preset(PRESETS[scheme])})
    dataset = stl.load(folder)
    assert usual_distance(dataset, in_f32(folder, dataset)) < 1e-5
    assert dataset.nbytes < (folder / "model.safetensors").stat().st_size
    ours = quantized(small, scheme, tmp_path).root_theta("blk", 0, "ffn_down")
    theirs = dataset.root_theta("blk", 0, "ffn_down")
    assert [leaf.describe() for leaf in ours.flatten().values()] == [
        theirs.tensor(key).describe() for key in ours.keys
    ]
    weights = (theta.tensor("weight").dequantize() for theta in (ours, theirs))
    torch.testing.assert_close(*weights, rtol=2 * ONE_ULP, atol=0)


@pytest.mark.parametrize("scheme", PRESETS)
def test_what_we_write_is_loaded_by_transformers(scheme, small, tmp_path):
    dataset, folder = quantized(small, scheme, tmp_path), tmp_path / "out"
    write_compressed_tensors(dataset, folder)
    assert usual_distance(dataset, in_f32(folder, dataset)) < 1e-5
    in_f32(folder, stl.load(folder))
    if "nvfp4" in scheme:  # a server fuses these, and keeps one global scale
        state, name = stored(folder), "model.layers.0.{}_proj.weight_global_scale"
        for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
            assert len({state[name.format(part)].item() for part in parts}) == 1


def test_the_last_rows_of_block_fp8_may_be_fewer(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 128}
    dataset = stl.quantize(write_llama(tmp_path / "m", **SMALL_LLAMA | sizes), "fp8-block")
    write_compressed_tensors(dataset, tmp_path / "out")
    assert dataset.root_theta.tensor("blk.0.attn_k.weight").shape == (192, 384)
    assert usual_distance(dataset, in_f32(tmp_path / "out", dataset)) < 1e-5


def test_experts_keep_their_own_global_scales_and_share_the_largest_for_inputs(tmp_path, caplog):
    source = families.write("mixtral", tmp_path / "m", intermediate_size=32, hidden_size=48)
    dataset = quantized(source, "nvfp4-w4a4", tmp_path, exclude=["attn_*"])
    write_compressed_tensors(dataset, tmp_path / "out")

    def widen_one(state):
        (name,) = (
            n for n in state if n.endswith("0.block_sparse_moe.experts.1.w2.input_global_scale")
        )
        state[name] = state[name] / 2

    loaded = stl.load(edited_copy(tmp_path / "out", tmp_path / "edited", tensors=widen_one))
    before, after = (d.root_theta("blk", 0, "ffn_down_exps") for d in (dataset, loaded))
    weight = after.tensor("weight")
    assert len(weight.planes["global_scale"].load().unique()) == weight.shape[0]
    assert error(weight.dequantize(), before.tensor("weight").dequantize()) < 2 * ONE_ULP
    assert after.tensor("q_input").scale == pytest.approx(2 * before.tensor("q_input").scale)
    assert "each stack takes its largest" in caplog.text


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8-block"])
def test_blocks_that_do_not_divide_a_row_are_not_written(scheme, llama, tmp_path):
    with pytest.raises(stl.InputError, match=r"has blocks of \d+, which do not divide its 72"):
        write_compressed_tensors(stl.quantize(llama, scheme), tmp_path / "out")


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_mxfp4"])
def test_modelopt_decodes_as_its_producer_does(name):
    theta = stl.load(FIXTURES / name).root_theta
    expected = torch.load(FIXTURES / name / "expected.pt")
    assert theta.tensor("blk.0.ffn_up.q_input").describe() == f"to {name[-5:]}"
    for key, values in expected.items():
        leaf = theta.tensor(key)
        got = leaf.dequantize() if key.endswith("weight") else ops.quantize(PROBE, leaf)
        assert got.equal(values), key


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": 32}, "group_size = 32"),
        ({"quant_algo": "NVFP4_SVD"}, "quant_algo = 'NVFP4_SVD'"),
        ({"tensors": put("weight_scale_2", torch.zeros(()))}, "not positive and finite"),
        ({"tensors": put("input_scale", torch.ones(2))}, "where NVFP4 has one number"),
        ({"tensors": put("weight_scale", torch.ones(32, 2).to(FP8))}, r"\[32, 2\], not \[32, 4\]"),
        ({"tensors": put("weight_scale", torch.ones(32, 4))}, "not float8_e4m3fn"),
        ({"tensors": put("weight_scale", torch.full((32, 4), torch.nan).to(FP8))}, "NaN"),
    ],
)
def test_what_is_wrong_with_nvfp4_is_named(changes, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_fixture("modelopt_nvfp4", tmp_path / "hf", **changes)).fingerprint()


def test_modelopt_may_leave_inputs_in_floats_or_rescale_them(tmp_path):
    def drop_input_scales(state):
        for name in [name for name in state if name.endswith("input_scale")]:
            del state[name]

    folder = edited_fixture(
        "modelopt_nvfp4", tmp_path / "a", drop_input_scales, quant_algo="W4A16_NVFP4"
    )
    assert stl.load(folder).root_theta("blk", 0, "attn_k").keys == ["weight", "bias"]
    factors = torch.linspace(1, 2, 64)
    folder = edited_fixture(
        "modelopt_nvfp4", tmp_path / "b", put("pre_quant_scale", factors), quant_algo="NVFP4_AWQ"
    )
    assert stl.load(folder).root_theta.tensor("blk.0.attn_k.premul_input").as_torch().equal(factors)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("weights", {"group_size": 64}, "weights.group_size = 64"),
        ("weights", {"num_bits": 6}, "weights.num_bits = 6"),
        ("weights", {"strategy": "channel"}, "weights.strategy = 'channel'"),
        ("input_activations", {"dynamic": False}, "input_activations.dynamic = False"),
        ("input_activations", {"num_bits": 8}, "scaled by powers of two"),
    ],
)
def test_other_small_floats_are_refused_by_name(part, changes, message, small, tmp_path):
    write_compressed_tensors(stl.quantize(small, "mxfp4-w4a4"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"][part] |= changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(stl.InputError, match=message):
        stl.load(tmp_path)


def read_gpt_oss(folder, **tensors):
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": {"quant_method": "mxfp4"}})
    )
    return assemble(folder, {f"experts.{k}": stl.PrimitiveTensor(t) for k, t in tensors.items()})


def test_the_experts_of_gpt_oss_decode_as_in_transformers(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 10, 2), dtype=torch.uint8)
    leaves = read_gpt_oss(tmp_path, gate_up_proj_blocks=blocks, gate_up_proj_scales=scales)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    up = leaves.pop("experts.gate_up_proj").take_rows(torch.arange(1, 10, 2))
    assert up.dequantize().equal(expected[:, 1::2])
    assert (up.nbytes, leaves) == (3 * 5 * 2 * 17, {})
    with pytest.raises(stl.InputError, match="has no down_proj_scales"):
        read_gpt_oss(tmp_path, down_proj_blocks=blocks)
    with pytest.raises(stl.InputError, match=r"down_proj_scales of the shape \[3, 2, 10\]"):
        read_gpt_oss(tmp_path, down_proj_blocks=blocks, down_proj_scales=scales.mT)


def test_a_gguf_file_holds_global_scales_beside_its_weights(tmp_path, caplog):
    kind, data = gguf.GGMLQuantizationType.NVFP4, random_blocks("NVFP4", (3, 5, 128))
    data[0, 0, 0] = 0x7F

    def read(factors):
        writer = gguf.GGUFWriter(tmp_path / f"{len(factors)}.gguf", "test")
        writer.add_tensor("up.weight", data, raw_dtype=kind)
        writer.add_tensor("up.scale", factors)
        writer.add_tensor("up.input_scale", factors)
        finish(writer)
        return read_parts(tmp_path / f"{len(factors)}.gguf")[1]

    factors = np.array([0.5, 2, 8], np.float32)
    (weight,) = read(factors).values()
    expected = gguf.dequantize(data, kind) * factors[:, None, None]
    assert weight.dequantize().equal(torch.from_numpy(expected))
    assert "the input_scale of 1 layers is not used" in caplog.text
    with pytest.raises(stl.InputError, match=r"up.scale is float32\[2\], but needs 3"):
        read(factors[:2])
