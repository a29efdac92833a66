import pytest
import torch

import sharktank_like as stl
from tests.helpers import FP8, error, random_tokens, reference_model, with_leaves, write_llama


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


@pytest.mark.parametrize("scheme", ["fp8", "fp8-tensor", "fp8-weight"])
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
