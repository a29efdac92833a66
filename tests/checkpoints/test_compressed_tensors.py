import pytest
import torch

import sharktank_like as stl
from tests.helpers.common import (
    FIXTURES,
    edited_copy,
    write_llama,
)
from tests.helpers.quantized import (
    SMALL_LLAMA,
    assert_same_weights,
    decompressed,
    distance,
    preset,
    write_compressed,
)

SCHEMES = {
    "fp8 static": preset("FP8"),
    "fp8 dynamic": preset("FP8_DYNAMIC"),
    "int8 with activations": preset("W8A8"),
    "int8 packed": preset("W8A16", strategy="channel", group_size=None),
    "int8 with zero points": preset("W8A16", strategy="group", group_size=32, symmetric=False),
    "int4": preset("W4A16", group_size=32),
    "int4 per tensor": preset("W4A16", strategy="tensor", group_size=None),
    "int4 with zero points": preset("W4A16_ASYM", group_size=32),
    "int4 with activations": preset("W4A8", group_size=32),
    "int3": preset("W4A16_ASYM", group_size=32, num_bits=3),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("small"), **SMALL_LLAMA)


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_and_logits_match_transformers(name, small, tmp_path):
    folder = write_compressed(small, tmp_path, {"group": SCHEMES[name]})
    dataset, model = stl.load(folder), decompressed(folder)
    assert_same_weights(dataset, model)
    inputs = SCHEMES[name].input_activations
    assert ("blk.0.ffn_up.q_input" in dataset.root_theta) == (inputs is not None)
    # Its int8 activations take amax to 127.5, and ours to 127.
    assert distance(dataset, model) < (0.03 if inputs and inputs.type == "int" else 1e-4)
    assert dataset.nbytes < 1.05 * (folder / "model.safetensors").stat().st_size


def test_fp8_in_blocks(small, tmp_path):
    scheme = preset("FP8_BLOCK", block_structure=[16, 32])
    scheme.input_activations.group_size = 32
    folder = write_compressed(small, tmp_path, {"group": scheme})
    assert_same_weights(stl.load(folder), decompressed(folder))
    assert distance(folder, decompressed(folder)) < 1e-4


def test_a_name_wins_over_a_pattern_and_that_over_a_class(small, tmp_path):
    groups = {
        "class": preset("FP8_DYNAMIC"),
        "pattern": preset("W4A16", [r"re:.*mlp\."], group_size=32),
        "name": preset("W8A8", ["model.layers.0.mlp.up_proj"]),
    }
    folder = write_compressed(small, tmp_path, groups, ignore=["lm_head", "re:.*o_proj"])
    dataset = stl.load(folder)
    assert_same_weights(dataset, decompressed(folder))
    nodes = ("attn_q", "attn_output", "ffn_gate", "ffn_up")
    dtypes = [dataset.root_theta.tensor("blk.0", node, "weight").dtype for node in nodes]
    assert dtypes == [torch.float8_e4m3fn, torch.float32, torch.uint8, torch.int8]


@pytest.mark.parametrize(("strategy", "count"), [("tensor", 1), ("attn_head", 2)])
def test_kv_scales_round_the_cache_as_transformers_does(strategy, count, small, tmp_path):
    cache = {"num_bits": 8, "type": "float", "strategy": strategy}
    folder = write_compressed(small, tmp_path, {"group": SCHEMES["int4"]}, kv_cache_scheme=cache)
    assert stl.load(folder).root_theta.tensor("blk.0.attn_v.q_cache").scale_count == count
    assert distance(folder, decompressed(folder)) < 1e-4


def test_an_older_file_may_have_a_column_index(small, tmp_path):
    """Today's release refuses these, so the same model is rebuilt with its columns reversed."""
    name = "model.layers.0.mlp.down_proj"

    def reverse_groups(state):
        state[f"{name}.weight_g_idx"] = (2 - torch.arange(96) // 32).int()
        state[f"{name}.weight_scale"] = state[f"{name}.weight_scale"].flip(1)

    folder = write_compressed(small, tmp_path / "plain", {"group": SCHEMES["int4"]})
    dataset = stl.load(edited_copy(folder, tmp_path / "indexed", tensors=reverse_groups))
    assert dataset.root_theta.tensor("blk.0.ffn_down.weight").layout.has_index
    assert_same_weights(dataset, decompressed(folder))


INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "nvfp4-pack-quantized"}, "format = 'nvfp4-pack-quantized'"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {"r": {}}}}, "transform_config"),
        ({"kv_cache_scheme": {"num_bits": 4}}, "kv_cache_scheme.num_bits = 4"),
        ({"config_groups": {"g": INT4 | {"targets": ["re:("]}}}, "valid patterns"),
        ({"config_groups": {"g": INT4 | {"targets": ["lm_head"]}}}, "none of the config_groups"),
        (
            {"config_groups": {"g": INT4 | {"input_activations": {"symmetric": False}}}},
            "input_activations.symmetric = False",
        ),
    ],
)
def test_what_cannot_be_read_is_named(options, message, tmp_path):
    config = {"quant_method": "compressed-tensors", "config_groups": {"g": INT4}} | options
    folder = edited_copy(FIXTURES / "modelopt", tmp_path / "hf", {"quantization_config": config})
    with pytest.raises(stl.InputError, match=message):
        stl.load(folder)
