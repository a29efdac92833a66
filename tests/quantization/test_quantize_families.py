"""Every scheme on every kind of block."""

import functools
from collections import defaultdict

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.scheme_catalog import SCHEMES
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.observing import Observer
from tests.helpers import families
from tests.helpers.calibrating import (
    CALIBRATED,
    IN_BLOCKS,
    SAMPLES,
    logits,
    quantize_with_report,
    skip_rounding,
    write_samples,
)
from tests.helpers.common import error, random_tokens, reference_model, with_leaves

NEVER_ROUNDED = (
    "ffn_gate_inp",
    "attn_k_b",
    "attn_v_b",
    "ssm_alpha",
    "ssm_beta",
    "ssm_conv1d",
    "_exps.bias",
    "layer_embd",
)
AMPLIFYING = ("gemma", "deepseek_v3", "qwen3_next", "qwen3_5")
"""With random weights, these make more of any noise."""
KINDS_OF_BLOCK = [
    "qwen3",
    "gpt2",
    "gptj",
    "bloom, residual from the norm",
    "falcon, new decoder",
    "mixtral",
    "qwen3_moe, normalized, a dense layer",
    "llama4_text",
]
FAMILIES = [
    *KINDS_OF_BLOCK,
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in families.ONE_OF_EACH
        if name not in KINDS_OF_BLOCK
    ),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: families.write(name, tmp_path_factory.mktemp("family")))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


def typical_error(got, reference):
    """Rounding sends a few tokens to other experts, which changes their logits altogether."""
    return ((got - reference).norm(dim=1) / reference.norm(dim=1)).median()


def gain_over_mistral(source, folder):
    """How much more a model's logits move, when plain noise is added to its matrices."""

    def noisy(leaf):
        is_matrix = leaf.name.startswith("blk") and len(leaf.shape) > 1
        noise = 1 + 0.01 * torch.randn(leaf.shape)
        return stl.PrimitiveTensor(leaf.dequantize() * noise) if is_matrix else leaf

    def response(dataset):
        torch.manual_seed(0)
        changed = stl.Dataset(dataset.properties, dataset.root_theta.transform(noisy))
        return typical_error(logits(changed), logits(dataset))

    return response(source) / response(stl.load(folder("mistral")))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_scheme_rounds_every_product_but_the_routers(folder, samples, name, tmp_path):
    source = stl.load(folder(name))
    reference, leaves = logits(source), source.root_theta.flatten().items()
    matrices = {n for n, leaf in leaves if n.startswith("blk") and len(leaf.shape) > 1}
    gain = gain_over_mistral(source, folder) if name.startswith(AMPLIFYING) else 1
    for scheme_name, scheme in SCHEMES.items():
        if scheme_name in IN_BLOCKS:  # see test_block_schemes.py
            continue
        options = samples | {"quantize_kv": "int8"} if scheme.needs_calibration else {}
        stl.quantize(source, scheme_name, **options).save(tmp_path / "model.irpa")
        saved = stl.load(tmp_path / "model.irpa")
        kept = {n for n in matrices if isinstance(saved.root_theta.tensor(n), stl.PrimitiveTensor)}
        assert kept == {n for n in matrices if any(node in n for node in NEVER_ROUNDED)}
        bound = {"int8": 0.04, "int3": 0.6, "int4": 0.3, "int6": 0.08}.get(scheme.codes, 0.16)
        assert 0 < typical_error(logits(saved), reference) < bound * gain, scheme_name


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("scheme", ["smoothquant", "awq"])
def test_rescaling_alone_changes_no_logit(folder, samples, monkeypatch, name, scheme):
    skip_rounding(monkeypatch)
    monkeypatch.setattr("sharktank_like.quantization.folding.find_factors", random_factors)
    rescaled = stl.quantize(folder(name), scheme, quantize_head=True, **samples)
    assert error(logits(rescaled), logits(folder(name))) < 1e-5
    is_recurrent = "ssm_qkv" in rescaled.root_theta("blk", 0)
    for node in ("ssm_qkv", "ssm_out") if is_recurrent else ("attn_q", "attn_output"):
        weights = (d.root_theta("blk", 0, node) for d in (rescaled, stl.load(folder(name))))
        assert error(*(theta.tensor("weight").dequantize() for theta in weights)) > 0.1


def random_factors(weights, statistics, scheme, origins):
    """Far from 1, which the search may well prefer on random weights."""
    return torch.randn(len(origins)).exp()[origins]


@pytest.mark.parametrize(
    ("name", "unfolded"),
    [
        ("gpt2", {"ffn_down"}),
        ("gptj", {"ffn_down"}),
        ("bloom, residual from the norm", {"attn_q", "attn_k", "attn_v", "ffn_up", "ffn_down"}),
        ("llama4_text", set()),
    ],
)
def test_only_what_cannot_be_folded_gets_a_premultiplier(folder, samples, name, unfolded):
    block = stl.quantize(folder(name), "awq", **samples).root_theta("blk", 1)
    assert {n.partition(".")[0] for n in block.flatten() if "premul_input" in n} == unfolded


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "llama4_text"])
@torch.no_grad()
def test_key_scales_are_those_of_what_transformers_caches(folder, samples, name):
    model = reference_model(folder(name))
    theta = stl.quantize(folder(name), "none", quantize_kv="fp8", **samples).root_theta
    caches = [model(torch.tensor([tokens])).past_key_values for tokens in SAMPLES]
    keys = torch.cat([cache.layers[1].keys[0] for cache in caches], 1)
    assert error(theta.tensor("blk.1.attn_k.q_cache").scale, keys.abs().amax((1, 2)) / 448) < 1e-5


@torch.no_grad()
def test_an_expert_is_calibrated_on_the_tokens_that_transformers_sends_it(
    folder, samples, monkeypatch
):
    model, routed, observers = reference_model(folder("mixtral")), defaultdict(list), []

    def record(_, arguments):
        x, chosen = arguments[:2]
        for expert in range(4):
            routed[expert].append(x[(chosen == expert).any(1)])

    model.model.layers[1].mlp.experts.register_forward_pre_hook(record)
    for tokens in SAMPLES:
        model(torch.tensor([tokens]))
    monkeypatch.setattr(
        "sharktank_like.quantization.calibration.Observer",
        lambda *arguments: observers.append(Observer(*arguments)) or observers[-1],
    )
    stl.quantize(folder("mixtral"), "awq", **samples)
    for expert, statistics in enumerate(observers[1].inputs["ffn_spread"].by_expert):
        x = torch.cat(routed[expert])
        assert error(statistics.gram, x.T @ x) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_small_expert_has_scales_of_its_own(folder, samples, scheme, monkeypatch):
    source, name = stl.load(folder("mixtral")), "blk.0.ffn_gate_exps.weight"
    sizes = torch.tensor([1, 1e-3, 1, 1])[:, None, None]
    weight = source.root_theta.tensor(name).dequantize() * sizes
    monkeypatch.setattr(
        "sharktank_like.quantization.folding.find_factors", lambda *a: torch.ones(len(a[-1]))
    )
    theta = stl.quantize(with_leaves(source, {name: weight}), scheme, **samples).root_theta
    assert (
        0
        < error(theta.tensor(name).dequantize()[1], weight[1])
        < (0.3 if scheme == "int3" else 0.15)
    )


@pytest.mark.parametrize("scheme", CALIBRATED)
def test_an_expert_that_no_token_reaches_is_reported_and_quantized(folder, tmp_path, scheme):
    source, tokens = folder("mixtral"), random_tokens(1)
    routing = reference_model(source)(torch.tensor([tokens]), output_router_logits=True)
    idle = sorted(routing.router_logits[0][0].argsort()[:2].tolist())
    dataset, report = quantize_with_report(source, scheme, **write_samples(tmp_path, [tokens]))
    reported = report.fallbacks["plain rounding, as no calibration token reached it"]
    assert [n for n in reported if "0.ffn_down" in n] == [f"blk.0.ffn_down_exps[{e}]" for e in idle]
    name = "blk.0.ffn_down_exps.weight"
    got, exact = (d.root_theta.tensor(name).dequantize()[idle] for d in (dataset, stl.load(source)))
    assert 0 < error(got, exact) < 0.1


def test_excluding_the_gates_does_not_concern_the_router(folder):
    quantized = stl.quantize(folder("qwen3_moe, normalized, a dense layer"), exclude="ffn_gate")
    theta = Model.of(quantized).theta
    assert isinstance(theta.tensor("blk.1.ffn_gate.weight"), stl.PrimitiveTensor)
    assert isinstance(theta.tensor("blk.0.ffn_gate_exps.weight"), stl.PlanarQuantizedTensor)
    with pytest.raises(stl.InputError, match="matches no layer that can be quantized"):
        stl.quantize(folder("mixtral"), override={"ffn_gate_inp": "int8"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scheme"),
    [("gpt2", "smoothquant"), ("llama4_text", "awq+gptq"), ("mixtral", "fp8-static")],
)
def test_calibrated_families_build(folder, samples, tmp_path, name, scheme):
    assert stl.build(folder(name), tmp_path / "out", scheme=scheme, **samples).passed
