import json
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import sharktank_like as stl
from sharktank_like import ops
from tests.helpers import families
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
    K_PROJ,
    PROBE,
    SMALL_LLAMA,
    assert_same_weights,
    edited_fixture,
    key_weight,
    put,
    stored_config,
    with_linears,
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small"), **SMALL_LLAMA | {"intermediate_size": 192})


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("gptq_4", "4 bits in groups of 32"),
        ("gptq_4_act_order", "4 bits in groups of 32 with zero points and a column index"),
        ("gptq_3", "3 bits in groups of 32 with zero points"),
        ("gptq_8", "8 bits in groups of 32 with zero points"),
        ("awq", "4 bits in groups of 32 with zero points"),
    ],
)
def test_integer_weights_decode_as_their_producer_does(name, stored):
    dataset = stl.load(FIXTURES / name)
    for leaf, expected in torch.load(FIXTURES / name / "expected.pt").items():
        weight = dataset.root_theta.tensor(leaf)
        assert weight.layout.describe() == stored
        assert weight.dequantize(torch.float16).equal(expected)
    assert dataset.nbytes < 1.02 * (FIXTURES / name / "model.safetensors").stat().st_size


@pytest.mark.parametrize("name", ["modelopt", "quark", "quark_fake", "quark_as_fp8"])
def test_static_fp8_rounds_as_its_producer_does(name):
    theta = stl.load(FIXTURES / name).root_theta
    for key, expected in torch.load(FIXTURES / name / "expected.pt").items():
        leaf = theta.tensor(key)
        got = leaf.dequantize() if key.endswith("weight") else ops.quantize(PROBE, leaf)
        assert leaf.dtype == FP8
        assert error(got, expected) < 1e-6
    assert theta.tensor("blk.0.attn_k.q_cache").dtype == theta.tensor("blk.0.attn_v.q_cache").dtype


@pytest.mark.parametrize(
    ("name", "side_file", "settings"),
    [
        ("modelopt", "hf_quant_config.json", None),
        ("gptq_4", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_a_side_file_can_describe_the_quantization(name, side_file, settings, tmp_path):
    folder = edited_copy(FIXTURES / name, tmp_path / "hf", {"quantization_config": None})
    if settings:
        (folder / side_file).write_text(json.dumps(settings))
    assert stl.load(folder).fingerprint() == stl.load(FIXTURES / name).fingerprint()


def add_one_to_zeros(state):
    for name in state:
        if name.endswith("qzeros"):
            state[name] += 0x11111111


@pytest.mark.parametrize("name", ["gptq_4", "gptq_4_act_order"])
def test_gptq_v2_stores_the_zeros_themselves(name, tmp_path):
    folder = edited_fixture(name, tmp_path / "hf", add_one_to_zeros, checkpoint_format="gptq_v2")
    assert stl.load(folder).fingerprint() == stl.load(FIXTURES / name).fingerprint()


def test_gptq_zeros_that_contradict_their_label_are_reported(tmp_path):
    with pytest.raises(stl.InputError, match=r"zeros that are all 8.* is labelled 'gptq'"):
        stl.load(edited_fixture("gptq_4", tmp_path / "v1", add_one_to_zeros))
    with pytest.raises(stl.InputError, match=r"zeros that are all 7.* is labelled 'gptq_v2'"):
        stl.load(edited_fixture("gptq_4", tmp_path / "v2", format="gptq_v2"))


def test_a_gptq_zero_of_0_wraps_around_and_is_reported(tmp_path, caplog):
    def underflow(state):
        state[f"{K_PROJ}.qzeros"][0, 0] |= 15

    weight = key_weight(edited_fixture("gptq_4", tmp_path / "hf", underflow))
    assert weight.unpacked_plane("zero")[:2, 0].tolist() == [0, 8]
    assert "cannot store a zero point of 0" in caplog.text


def test_gptq_layers_may_have_sizes_of_their_own(tmp_path):
    def mix(state):
        other = safetensors.torch.load_file(FIXTURES / "gptq_8/model.safetensors")
        state |= {name: tensor for name, tensor in other.items() if name.startswith(K_PROJ)}

    folder = edited_fixture("gptq_4", tmp_path / "hf", mix, dynamic={"+:.*k_proj": {"bits": 8}})
    assert key_weight(folder).dequantize().equal(key_weight(FIXTURES / "gptq_8").dequantize())


def test_gptq_may_have_one_group(tmp_path):
    def keep_first_group(state):
        for name, tensor in state.items():
            if name.endswith(("qzeros", "scales", "g_idx")):
                state[name] = tensor * 0 if name.endswith("g_idx") else tensor[:1]

    weight = key_weight(edited_fixture("gptq_8", tmp_path / "hf", keep_first_group, group_size=-1))
    expected = torch.load(FIXTURES / "gptq_8/expected.pt")["blk.0.attn_k.weight"]
    assert weight.layout.describe() == "8 bits per channel with zero points"
    assert weight.dequantize(torch.float16)[:, :32].equal(expected[:, :32])


def test_awq_at_8_bits_keeps_even_outputs_first(small, tmp_path):
    def number_the_outputs(weight):
        outputs, inputs = weight.shape
        row = (torch.arange(outputs).view(-1, 4)[:, [0, 2, 1, 3]].flatten()).byte()
        words = row.view(torch.int32)
        scales = torch.ones(1, outputs).half()
        return {"qweight": words.repeat(inputs, 1), "qzeros": words[None] & 0, "scales": scales}

    config = {"quant_method": "awq", "bits": 8, "group_size": -1}
    weight = key_weight(with_linears(small, tmp_path / "hf", config, number_the_outputs))
    assert weight.dequantize()[:, 7].tolist() == list(range(32))


def test_eetq_is_put_back_in_order(small, tmp_path):
    model = reference_model(small).requires_grad_(False)

    def round_rows(weight):
        scales = (weight.abs().amax(1, keepdim=True) / 128).half()
        return (weight / scales).round().clamp(-128, 127), scales

    def reorder(weight):
        (outputs, inputs), (codes, scales) = weight.shape, round_rows(weight)
        a, b, c, d, e = torch.unravel_index(
            torch.arange(weight.numel()), (outputs // 2, inputs // 64, 2, 4, 16)
        )
        stored = codes[2 * a + c, 64 * b + 16 * d + e // 2 + 8 * (e % 2)] + 128
        return {
            "weight": stored.byte().view(torch.int8).view(inputs, outputs),
            "weight_scales": scales[:, 0],
        }

    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            weight.copy_(torch.mul(*round_rows(weight)))
    folder = with_linears(small, tmp_path / "hf", {"quant_method": "eetq"}, reorder)
    assert_same_weights(stl.load(folder), model)


def test_fbgemm_bounds_its_activations_and_leaves_some_layers_alone(small, tmp_path):
    def round_ffn(weight):
        if 192 not in weight.shape:  # as Llama 3.1 405B, which leaves attention alone
            return {"weight": weight}
        scale = weight.abs().amax(1, keepdim=True) / 448
        return {"weight": (weight / scale).to(FP8), "weight_scale": scale}

    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 3.0}
    block = stl.load(with_linears(small, tmp_path / "hf", config, round_ffn)).root_theta("blk", 0)
    stored = round_ffn(reference_model(small).model.layers[0].mlp.up_proj.weight)
    expected = stored["weight"].float() * stored["weight_scale"]
    assert block.tensor("ffn_up.weight").dequantize().equal(expected)
    assert ops.quantize(PROBE, block.tensor("ffn_up.q_input")).max().item() == pytest.approx(3)
    assert block("attn_q").keys == ["weight", "bias"]


@pytest.mark.parametrize("scale_format", ["float", "ue8m0"])
def test_block_fp8_decodes_as_transformers_does(small, tmp_path, scale_format):
    config = transformers.FineGrainedFP8Config(weight_block_size=[32, 16], scale_fmt=scale_format)
    producer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def convert(weight):
        return {key[2:]: t for key, t in producer.convert({"x.weight": weight}).items()}

    folder = with_linears(small, tmp_path / "hf", config.to_dict(), convert)
    assert_same_weights(stl.load(folder), reference_model(folder))
    inputs = stl.load(folder).root_theta.tensor("blk.0.ffn_up.q_input")
    assert inputs.describe() == "to float8_e4m3fn, dynamic per 16 channels"


def test_the_last_block_of_fp8_may_be_short(small, tmp_path):
    def number_the_blocks(weight):
        counts = [-(-size // 128) for size in weight.shape]
        scale = torch.arange(1.0, counts[0] * counts[1] + 1).view(counts)
        return {"weight": torch.ones_like(weight).to(FP8), "weight_scale_inv": scale}

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    dataset = stl.load(with_linears(small, tmp_path / "hf", config, number_the_blocks))
    up = dataset.root_theta.tensor("blk.0.ffn_up.weight").dequantize()
    assert up[:, 0].tolist() == [1] * 128 + [2] * 64


def test_per_tensor_fp8_may_have_dynamic_activations_and_one_kv_scale(tmp_path):
    def change(state):
        for name in [name for name in state if name.endswith(("input_scale", "v_scale"))]:
            del state[name]
        state["model.layers.0.self_attn.kv_scale"] = state.pop("model.layers.0.self_attn.k_scale")

    folder = edited_fixture("quark_as_fp8", tmp_path / "hf", change, activation_scheme="dynamic")
    block = stl.load(folder).root_theta("blk", 0)
    assert block.tensor("attn_q.q_input").per == "token"
    assert block.tensor("attn_k.q_cache").rounds_like(block.tensor("attn_v.q_cache"))


@pytest.mark.parametrize("name", ["gptq_8", "awq", "modelopt", "quark"])
def test_an_imported_model_is_near_the_float_one(name, tmp_path):
    tokens = random_tokens(24)
    expected = stl.LLM(write_llama(tmp_path, **SMALL_LLAMA)).logits(tokens)
    assert 0 < error(stl.LLM(FIXTURES / name).logits(tokens), expected) < 0.2


def drop(key):
    return lambda state: state.pop(f"{K_PROJ}.{key}")


@pytest.mark.parametrize(
    ("name", "options", "tensors", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, None, "quant_method = 'bitsandbytes' is not"),
        ("awq", {"version": "gemv"}, None, "version = 'gemv' is not supported"),
        ("awq", {"group_size": 16}, None, r"scales of the shape \[2, 32\], not \[4, 32\]"),
        ("gptq_4", {"bits": 5}, None, "bits = 5 is not supported"),
        ("gptq_4", {"checkpoint_format": "marlin"}, None, "checkpoint_format = 'marlin'"),
        ("gptq_4", {}, drop("qzeros"), "k_proj is quantized but has no qzeros"),
        ("gptq_4", {}, put("g_idx", torch.full([64], 2)), "points outside its 2 groups"),
        ("gptq_4", {}, put("qweight", torch.ones(8, 32)), "qweight as float32.*, not int32"),
        ("gptq_4_act_order", {}, drop("g_idx"), "has no g_idx"),
        ("modelopt", {"quant_algo": "W8A16"}, None, "quant_algo = 'W8A16'"),
        ("modelopt", {}, drop("input_scale"), "has no input_scale"),
        ("modelopt", {}, put("input_scale", torch.zeros(())), "not positive and finite"),
        ("modelopt", {}, put("weight_scale", torch.ones(3)), r"shape \[3\], not \[1, 1\]"),
        ("quark", {}, put("input_zero_point", torch.ones(())), "only symmetric rounding"),
        ("quark", {"global_quant_config": {"weight": {"dtype": "fp4"}}}, None, "dtype = 'fp4'"),
        ("quark_as_fp8", {"weight_block_size": [128]}, None, "weight_block_size"),
    ],
)
def test_what_cannot_be_read_is_named(name, options, tensors, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_fixture(name, tmp_path / "hf", tensors, **options))


def test_a_problem_of_every_block_is_told_once(llama, tmp_path, command):
    config = {"quant_method": "fbgemm_fp8"}
    folder = with_linears(llama, tmp_path / "hf", config, lambda w: {"weight": w.to(FP8)})
    outcome = command("inspect", folder)
    assert outcome.status == 2
    assert "q_proj is quantized but has no weight_scale (and likewise in 2 more" in outcome.err
    assert len(outcome.err.splitlines()) == 8


def test_codes_without_a_config_are_refused(tmp_path):
    folder = edited_copy(FIXTURES / "quark", tmp_path / "bare", {"quantization_config": None})
    with pytest.raises(stl.InputError, match="is not part of this model"):
        stl.load(folder)


def test_the_zero_biases_of_older_gptq_files_are_no_leftovers(tmp_path):
    def zero_the_biases(state):
        state |= {name: tensor * 0 for name, tensor in state.items() if name.endswith(".bias")}

    unbiased = {"attention_bias": False, "mlp_bias": False}
    folder = edited_copy(FIXTURES / "gptq_4", tmp_path / "zeros", unbiased, zero_the_biases)
    assert stl.load(folder).root_theta("blk.0.attn_k").keys == ["weight"]
    with pytest.raises(stl.InputError, match=r"proj\.bias is not part of this model"):
        stl.load(edited_copy(FIXTURES / "gptq_4", tmp_path / "others", unbiased))


@torch.no_grad()
def test_fbgemm_scales_llama_4s_experts_along_their_outputs(tmp_path):
    # With square matrices, only the values can show a scale on the wrong axis.
    model = families.write_with_model("llama4_text", tmp_path / "hf", intermediate_size=72)

    def round_experts(state):
        for name in [name for name in state if ".experts." in name]:
            scale = state[name].abs().amax(1, keepdim=True) / 448
            state[name] = (state[name] / scale).to(FP8)
            model.get_parameter(name)[:] = state[name].float() * scale
            state[f"{name}_scale"] = scale.mT.contiguous() if "down" in name else scale

    config = {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    dataset = stl.load(edited_copy(tmp_path / "hf", tmp_path / "fp8", config, round_experts))
    assert dataset.root_theta.tensor("blk.1.ffn_up_exps.q_input").amax_bound == 1200
    assert dataset.root_theta.tensor("blk.1.ffn_down_exps.weight").dtype == FP8
    dataset.transform(lambda leaf: None if leaf.name.endswith("q_input") else leaf)
    tokens = random_tokens(24)
    assert error(stl.LLM(dataset).logits(tokens), model(torch.tensor([tokens])).logits[0]) < 1e-4


@pytest.mark.parametrize(("family", "activation"), [("falcon", "act"), ("bloom", "gelu_impl")])
def test_awq_divides_the_results_of_an_ungated_activation(family, activation, tmp_path):
    def rescale(state):
        layer, scales = "transformer.h.1.mlp", torch.linspace(0.5, 2, 288)
        state[f"{layer}.{activation}.scales"] = scales
        state[f"{layer}.dense_4h_to_h.weight"] *= scales

    source, tokens = families.write(family, tmp_path / "hf"), random_tokens(8)
    config = {"quantization_config": stored_config("awq")}
    folder = edited_copy(source, tmp_path / "awq", config, rescale)
    assert error(stl.LLM(folder).logits(tokens), stl.LLM(source).logits(tokens)) < 1e-5
