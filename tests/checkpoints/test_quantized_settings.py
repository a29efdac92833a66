"""How a layer is quantized is read from the config, as the format's own library reads it."""

import json

import pytest
import torch
from compressed_tensors.quantization import QuantizationScheme

import sharktank_like as stl
from tests.helpers.common import FP8, edited_copy, reference_model, write_llama
from tests.helpers.quantized import (
    K_PROJ,
    SMALL_LLAMA,
    assert_same_weights,
    decompressed,
    distance,
    edited_fixture,
    key_weight,
    preset,
    put,
    stored_config,
    with_linears,
    write_compressed,
)

ALL, DOWN = ["re:.*proj$"], ["re:.*down_proj$"]
FP8_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "channel"}
FP8_INPUTS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
GROUPS = {
    "fp8, patterns": [
        preset("FP8_DYNAMIC", ALL),
        QuantizationScheme(targets=DOWN, weights=FP8_WEIGHTS),
    ],
    "integers, patterns": [
        preset("W4A16", ALL, group_size=32),
        preset("W8A16", DOWN, group_size=32, strategy="group"),
    ],
    "the wider pattern sorts first": [
        preset("FP8", ["re:model.*down_proj"]),
        preset("FP8_DYNAMIC", ALL),
    ],
    "a repeated target": [preset("FP8"), preset("W4A16", group_size=32)],
    "only inputs": [
        preset("FP8_DYNAMIC"),
        QuantizationScheme(targets=DOWN, input_activations=FP8_INPUTS),
    ],
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small"), **SMALL_LLAMA)


@pytest.fixture(scope="module")
def compressed(small, tmp_path_factory):
    groups = {
        "fp8": preset("FP8", strategy="channel"),
        "int4": preset("W4A16", DOWN, group_size=32),
    }
    return write_compressed(
        small, tmp_path_factory.mktemp("ct"), groups, ["lm_head", "re:.*o_proj"]
    )


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("name", GROUPS)
def test_targets_are_matched_in_the_librarys_order(name, small, tmp_path):
    groups = {f"group_{number}": group for number, group in enumerate(GROUPS[name])}
    folder = write_compressed(small, tmp_path / "written", groups)
    # The library saves the groups that came to apply, in an order of its own.
    config = quantization_of(folder)
    config["config_groups"] = {key: group.model_dump(mode="json") for key, group in groups.items()}
    folder = edited_copy(folder, tmp_path / "hf", {"quantization_config": config})
    model = decompressed(folder)
    assert_same_weights(stl.load(folder), model)
    assert distance(folder, model) < 1e-4


def test_options_may_be_left_out_or_in_capitals(compressed, tmp_path):
    config = quantization_of(compressed) | {"transform_config": {"config_groups": {}}}
    for group in config["config_groups"].values():
        group["weights"]["type"] = group["weights"]["type"].upper()
        if group["weights"].pop("strategy") == "channel":
            group["weights"]["group_size"] = -1
    folder = edited_copy(compressed, tmp_path / "hf", {"quantization_config": config})
    assert distance(folder, decompressed(folder)) < 1e-4


def test_activations_with_no_type_are_integers(small, tmp_path):
    folder = write_compressed(small, tmp_path / "written", {"group": preset("W8A8")})
    config = quantization_of(folder)
    for group in config["config_groups"].values():
        del group["input_activations"]["type"]
    edited = edited_copy(folder, tmp_path / "hf", {"quantization_config": config})
    assert (
        decompressed(edited).model.layers[0].mlp.up_proj.quantization_scheme.input_activations.type
        == "int"
    )
    assert stl.load(edited).fingerprint() == stl.load(folder).fingerprint()


def test_scales_that_the_config_does_not_ask_for(compressed, tmp_path, caplog):
    def add(state):
        for key in ("o_proj.weight_scale", "k_scale", "v_scale"):
            state[f"model.layers.0.self_attn.{key}"] = torch.full([1], 0.05)

    folder = edited_copy(compressed, tmp_path / "hf", tensors=add)
    assert distance(folder, decompressed(folder)) < 1e-4
    assert "ignore lists their module" in caplog.text
    assert "has no kv_cache_scheme" in caplog.text


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"ignore": ["re:.*k_proj"]}, None, "k_proj is quantized, but the config's ignore lists"),
        ({}, put("weight_scale", torch.ones(1, 32)), r"shape \[1, 32\], not \[32, 1\]"),
        ({}, put("input_scale", torch.ones(64)), "but the strategy 'tensor' has one"),
    ],
)
def test_tensors_that_contradict_the_groups(options, tensors, message, compressed, tmp_path):
    config = {"quantization_config": quantization_of(compressed) | options}
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_copy(compressed, tmp_path / "hf", config, tensors))


def test_gptq_takes_a_group_size_from_the_first_pattern(tmp_path):
    def regroup(state):
        state[f"{K_PROJ}.g_idx"] = torch.arange(64, dtype=torch.int32) // 48

    dynamic = {"-:.*lm_head": {}, "+:.*k_proj": {"group_size": 48}, r".*\.k_": {"bits": 2}}
    weight = key_weight(edited_fixture("gptq_4", tmp_path / "hf", regroup, dynamic=dynamic))
    assert weight.layout.describe() == "4 bits in groups of 48"


def quark_weights(**options):
    general = stored_config("quark")["global_quant_config"]
    general["weight"] |= options
    return {"global_quant_config": general, "layer_quant_config": {}}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gptq_4", {"dynamic": {".*k_proj": {"group_size": 16}}}, "k_proj has scales of the shape"),
        ("gptq_4", {"dynamic": {"+:(": {}}}, "not a valid pattern"),
        ("modelopt", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "weight_scale of the shape"),
        ("modelopt", {"quant_method": "fbgemm_fp8"}, "weight_scale of the shape"),
        ("quark", quark_weights(qscheme="per_channel", ch_axis=0), "weight_scale of the shape"),
        ("quark", quark_weights(qscheme="per_channel", ch_axis=1), "ch_axis = 1"),
    ],
)
def test_shapes_do_not_overrule_the_config(name, options, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_fixture(name, tmp_path / "hf", **options))


def test_fp8_has_the_usual_blocks_if_none_are_given(tmp_path):
    def number_the_blocks(weight):
        counts = [size // 128 for size in weight.shape]
        scale = torch.arange(1.0, counts[0] * counts[1] + 1).view(counts)
        return {"weight": weight.to(FP8), "weight_scale_inv": scale}

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    source = write_llama(tmp_path / "floats", **SMALL_LLAMA | sizes)
    config = {"quant_method": "fp8", "activation_scheme": "Dynamic"}
    folder = with_linears(source, tmp_path / "hf", config, number_the_blocks)
    assert_same_weights(stl.load(folder), reference_model(folder))
