import argparse

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.support import records
from sharktank_like.support.flags import as_flags
from sharktank_like.tools._arguments import given
from sharktank_like.tools._quantization import add_quantization
from tests.helpers.common import (
    FP8,
    error,
    random_tokens,
    reference_model,
    with_leaves,
    write_llama,
)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return stl.load(write_llama(folder, tie_word_embeddings=True, num_hidden_layers=12))


def quantized_nodes(dataset):
    leaves = dataset.root_theta.flatten().items()
    planar = (name for name, leaf in leaves if isinstance(leaf, stl.PlanarQuantizedTensor))
    return {name.removesuffix(".weight") for name in planar}


def simulate(x, axes):
    scale = x.abs().amax(axes, keepdim=True) / 448
    return (x / scale).to(FP8).float() * scale


@pytest.mark.parametrize(
    ("scheme", "weight_axes", "input_axes"),
    [("fp8", 1, 2), ("fp8-tensor", (0, 1), (0, 1, 2)), ("fp8-weight", 1, None)],
)
@torch.no_grad()
def test_a_scheme_matches_its_simulation_in_transformers(llama, scheme, weight_axes, input_axes):
    model, tokens = reference_model(llama), random_tokens(9)
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(simulate(module.weight, weight_axes))
            if input_axes is not None:
                module.register_forward_pre_hook(lambda _, x: simulate(x[0], input_axes))
    expected, got = (
        model(torch.tensor([tokens])).logits[0],
        stl.LLM(stl.quantize(llama, scheme)).logits(tokens),
    )
    assert error(got, expected) < 1e-4
    assert error(stl.LLM(llama).logits(tokens), expected) > 1e-2


def test_only_the_blocks_linear_layers_are_quantized_by_default(llama):
    nodes = quantized_nodes(stl.quantize(llama))
    assert len(nodes) == 3 * 7
    assert all(node.startswith("blk.") and "norm" not in node for node in nodes)


@pytest.mark.parametrize("scheme", ["fp8", "fp8-tensor", "fp8-weight", "int8"])
def test_quantizing_a_tied_head_leaves_the_embedding(tied, scheme):
    theta = stl.quantize(tied, scheme, quantize_head=True).root_theta
    table = tied.root_theta.tensor("token_embd.weight").dequantize()
    assert theta.tensor("token_embd.weight").dequantize().equal(table)
    assert 0 < error(theta.tensor("output.weight").dequantize(), table) < 0.04
    assert "output" not in tied.root_theta


@pytest.mark.parametrize(
    ("pattern", "count"),
    [("blk.1", 7), ("ffn_gate", 12), ("blk.*.attn_[qk]", 24), ("blk.3.ffn_up.weight", 1)],
)
def test_exclude_matches_whole_parts_of_names(tied, pattern, count):
    nodes = quantized_nodes(stl.quantize(tied, exclude=[pattern]))
    assert len(nodes) == 12 * 7 - count
    assert "blk.11.ffn_down" in nodes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "ffn_gat"}, "'ffn_gat' matches no layer"),
        ({"scheme": "fp7"}, "unknown scheme 'fp7'"),
        ({"scheme": "none", "quantize_head": True}, "need a --scheme"),
        ({"exclude": [3]}, "--exclude takes strings"),
        ({"override": "int8"}, "takes PATTERN=SCHEME"),
        ({"override": {"blk.0": "int7"}}, "unknown scheme 'int7'"),
        ({"scheme": "gptq+gptq"}, "unknown scheme 'gptq.gptq'"),
        ({"scheme": "gptq+"}, "unknown scheme"),
        ({"scheme": "fp8+int4"}, "has two formats"),
        ({"scheme": "awq+smoothquant"}, "two ways to scale channels"),
        ({"scheme": "fp8", "target_bits": 5}, "chooses among integers, so it cannot go with fp8"),
        ({"target_bits": 0}, "--target-bits is from 0 to 32"),
        ({"target_bits": 3}, "is too few: with scales, these layers take at least"),
        ({"target_bits": 5, "exclude": "blk"}, "every layer is excluded or overridden"),
        ({"scheme": "none", "tune": True}, "need a --scheme"),
        ({"override": {"output": "int8"}}, "the head needs --quantize-head"),
        ({"group_size": 64}, "integers in groups, not for fp8"),
        ({"scheme": "int8", "symmetric": True}, "integers in groups, not for int8"),
        ({"scheme": "int4", "group_size": 0}, "positive, or -1"),
        ({"scheme": "int8", "static_activations": True}, "is for smoothquant"),
        ({"quantize_kv": "int4"}, "fp8 or int8, not 'int4'"),
        ({"scheme": "awq", "calibration": ["a text"]}, "calibration should be a path"),
        ({"calibration_samples": 0}, "--calibration-samples takes positive"),
    ],
)
def test_bad_options_are_named(tied, options, message):
    with pytest.raises(stl.InputError, match=message):
        stl.quantize(tied, **options)


def test_a_quantized_source_is_kept_unless_a_scheme_is_named(tied, caplog):
    once = stl.quantize(tied, "fp8-tensor")
    assert stl.quantize(once).fingerprint() == once.fingerprint()
    assert not caplog.text
    assert "blk.0.attn_q.q_input" not in stl.quantize(once, "fp8-weight").root_theta
    assert "84 layers were quantized already" in caplog.text


def test_a_weight_row_of_zeros_decodes_to_zeros(tied):
    weight = torch.randn(72, 72).index_fill(0, torch.tensor(3), 0)
    theta = stl.quantize(with_leaves(tied, {"blk.0.attn_q.weight": weight})).root_theta
    decoded = theta.tensor("blk.0.attn_q.weight").dequantize()
    assert decoded.isfinite().all()
    assert not decoded[3].any()


def test_a_leaf_that_nothing_would_use_is_refused(tied):
    stray = {"blk.0.attn_q.q_output": stl.DynamicScaledQuantizer(dtype=FP8)}
    with pytest.raises(stl.InputError, match="q_output is not part of this model"):
        stl.LLM(with_leaves(tied, stray))


def stored_weight(dataset, weight, scheme, **options):
    dataset = stl.quantize(
        with_leaves(dataset, {"blk.0.ffn_down.weight": weight}), scheme, **options
    )
    return dataset.root_theta.tensor("blk.0.ffn_down.weight")


def test_int8_matches_torch(tied):
    weight = torch.randn(72, 100)
    scale, zero = weight.abs().amax(1) / 127, torch.zeros(72, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, scale, zero, 0, -127, 127)
    assert error(stored_weight(tied, weight, "int8").dequantize(), expected) < 1e-3


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("group_size", "run"), [(None, 32), (48, 48), (128, 100), (-1, 100)])
def test_int4_matches_torchs_observer(tied, group_size, run, symmetric):
    weight, expected = torch.randn(72, 100, generator=torch.Generator().manual_seed(0)), []
    weight[3], weight[4] = 0, weight[4].abs()
    stored = stored_weight(tied, weight, "int4", group_size=group_size, symmetric=symmetric)
    scales = stored.unpacked_plane("scale")
    for group, scale in zip(weight.split(run, 1), scales.float().T, strict=True):
        observer = torch.ao.quantization.PerChannelMinMaxObserver(
            qscheme=torch.per_channel_symmetric if symmetric else torch.per_channel_affine,
            quant_min=0,
            quant_max=15,
        )
        observer(group)
        their_scale, zero = observer.calculate_qparams()
        torch.testing.assert_close(scale, their_scale, rtol=1e-3, atol=2e-7)
        zero = torch.full_like(zero, 8) if symmetric else zero  # torch puts the spare code on top
        expected.append(torch.fake_quantize_per_channel_affine(group, scale, zero.int(), 0, 0, 15))
    differing = (stored.dequantize() - torch.cat(expected, 1)).abs() > 1e-6
    assert differing.float().mean() < 0.002  # ties may go either way
    assert scales.dtype == torch.float16
    assert not stored.dequantize()[3].any()


def test_the_default_group_is_the_largest_that_divides(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 1}
    block = stl.quantize(write_llama(tmp_path, **sizes), "int4").root_theta("blk", 0)
    nodes = ("ffn_down", "ffn_up", "attn_output")
    assert [block.tensor(node, "weight").layout.group for node in nodes] == [128, 64, 32]


def test_int4_says_when_f16_cannot_hold_its_scales(tied, caplog):
    with pytest.raises(stl.InputError, match=r"blk\.0\.ffn_down\.weight .* overflows"):
        stored_weight(tied, torch.randn(72, 100) * 1e6, "int4").dequantize()
    stored_weight(tied, torch.randn(72, 100) * 1e-6, "int4").dequantize()
    assert caplog.text.count("f16 scales are coarse") == 1


def test_layers_can_have_different_schemes(tied):
    override = {"ffn_down": "int8", "blk.1": "fp8", "blk.1.attn_q": "none"}
    theta = stl.quantize(tied, "int4", override=override, exclude="blk.2").root_theta
    expected = {
        "blk.0.attn_q": torch.uint8,
        "blk.11.ffn_down": torch.int8,
        "blk.1.ffn_down": FP8,
        "blk.1.attn_q": torch.float32,
        "blk.2.ffn_down": torch.float32,
    }
    assert {node: theta.tensor(node, "weight").dtype for node in expected} == expected
    assert sum(name.endswith("q_input") for name in theta.flatten()) == 6


def test_options_survive_json_and_the_command_line(tmp_path):
    options = QuantizeOptions(
        "awq",
        exclude="blk.0",
        quantize_head=True,
        override={"ffn_down": "smoothquant"},
        group_size=-1,
        symmetric=True,
        static_activations=True,
        quantize_kv="int8",
        calibration=tmp_path / "a text.txt",
        calibration_samples=3,
        calibration_length=7,
    )
    assert records.from_json(QuantizeOptions, records.to_json(options), "options") == options
    add_quantization(parser := argparse.ArgumentParser())
    assert QuantizeOptions(**given(parser.parse_args(as_flags(options)), options)) == options


def test_calibration_that_nothing_needs_is_noticed(tied, caplog):
    stl.quantize(tied, "int8", calibration="unread.txt")
    assert "int8 needs no calibration" in caplog.text
