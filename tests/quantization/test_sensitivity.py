"""Ranking layers, spending a budget of bits on them, and the samples that a model writes."""

import json
import math

import pytest
import torch

import sharktank_like as stl
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.own_samples import write_samples as own_samples
from sharktank_like.quantization.passes import Weights, backward
from tests.helpers import families
from tests.helpers.calibrating import kl_between, quantize_with_report, write_samples
from tests.helpers.common import error, random_tokens, reference_model, slow_but, with_leaves

SAMPLES = [random_tokens(24, seed) for seed in range(48)]
FAMILIES = ["gemma4_text", "qwen3_next", "gpt2", "gpt_oss", "deepseek_v3", "llama4_text", "bloom"]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"), SAMPLES)


@pytest.fixture(scope="module")
def few(samples):
    return samples | {"calibration_samples": 8}


@pytest.mark.parametrize("name", slow_but(FAMILIES[:2], FAMILIES))
def test_gradients_are_those_of_transformers(name, tmp_path):
    """At the first block's input projection, which every later step has a part in."""
    theirs, tokens = families.write_with_model(name, tmp_path).eval(), random_tokens(20)
    model, seed, seen = Model.of(stl.load(tmp_path)), torch.randn(1, 20, 301), {}
    weights = Weights(model, torch.float32)

    def watch(node, x, gradient, experts):
        seen[node] = gradient

    assert len(list(backward(model, weights, [tokens], lambda _, s, z: seed[:, s], watch))) > 2
    node = "blk.0.ssm_out" if name == "qwen3_next" else "blk.0.attn_output"
    ends = ("o_proj", "out_proj", "attn.c_proj", "attention.dense")
    module, results = next(m for n, m in theirs.named_modules() if n.endswith(ends)), []
    module.register_forward_hook(lambda _, x, y: results.append(y))
    logits = theirs.requires_grad_()(torch.tensor([tokens])).logits
    (expected,) = torch.autograd.grad(logits, results, seed)
    assert error(seen[node], expected.view(seen[node].shape)) < 1e-4


@pytest.mark.parametrize("scheme", slow_but(["int5", "fp8"], ["int5", "fp8", "awq+gptq"]))
def test_each_estimate_is_near_the_kl_with_that_layer_alone(llama, samples, scheme):
    source, result = stl.load(llama), stl.sensitivity(llama, scheme, quantize_head=True, **samples)
    assert len(result.layers) == 22
    assert [layer.kl for layer in result.layers] == sorted(x.kl for x in result.layers)[::-1]
    for layer in result.layers[::4]:
        flags = {"override": {layer.name: scheme}, "quantize_head": True}
        alone = stl.quantize(source, "none", **flags, **samples)
        assert layer.kl == pytest.approx(kl_between(source, alone, SAMPLES), rel=0.5), layer


def test_the_command_prints_a_table_or_json_and_draws(llama, few, command, tmp_path):
    flags = "--scheme=int4", "--calibration", few["calibration"], "--calibration-samples=2"
    table = command("sensitivity", llama, *flags, "--plot", tmp_path / "costs.PNG")
    layers = json.loads(command("sensitivity", llama, *flags, "--json").out)["layers"]
    assert [line.split()[0] for line in table.out.splitlines()[1:22]] == [x["name"] for x in layers]
    assert all(layer["kl"] > 0 for layer in layers)
    assert (tmp_path / "costs.PNG").read_bytes().startswith(b"\x89PNG")
    for bad, message in (
        (("--plot", tmp_path / "costs.txt"), "should end in one of .png"),
        (("--scheme=none",), "no layer is quantized"),
    ):
        outcome = command("sensitivity", llama, *bad)
        assert (outcome.status, message in outcome.err) == (2, True)


def bits_of(dataset):
    leaves = dataset.root_theta.flatten().values()
    rounded = [leaf for leaf in leaves if isinstance(leaf, stl.PlanarQuantizedTensor)]
    return 8 * sum(leaf.nbytes for leaf in rounded) / sum(math.prod(x.shape) for x in rounded)


def test_a_budget_is_kept_and_does_better_than_equal_bits(llama, few):
    source, faint = stl.load(llama), ("blk.1.attn_output.weight", "blk.1.ffn_down.weight")
    source = with_leaves(source, {n: source.root_theta.tensor(n).dequantize() / 50 for n in faint})
    equal = stl.quantize(source, "int5")
    mixed = stl.quantize(source, "int4", target_bits=bits_of(equal), **few)
    assert bits_of(equal) - 0.1 < bits_of(mixed) <= bits_of(equal)
    assert [
        mixed.root_theta.tensor(f"blk.1.{n}.weight").layout.bits for n in ("attn_q", "ffn_up")
    ] == [3, 3]
    assert kl_between(source, mixed, SAMPLES[8:]) < 0.8 * kl_between(source, equal, SAMPLES[8:])


def test_the_printed_recipe_gives_the_same_model(llama, few, command, tmp_path):
    flags = ["--calibration", few["calibration"], "--calibration-samples=8", "--exclude=attn_k"]
    fixed = "--override=blk.2=fp8-weight"
    first = command(
        "quantize", llama, "-o", tmp_path / "a.irpa", "--target-bits=6.5", fixed, *flags
    )
    recipe = next(line for line in first.out.splitlines() if "--override" in line).split()
    assert command("quantize", llama, "-o", tmp_path / "b.irpa", *recipe, *flags).status == 0
    assert (tmp_path / "a.irpa").read_bytes() == (tmp_path / "b.irpa").read_bytes()
    made = stl.load(tmp_path / "a.irpa")
    assert f"at {bits_of(made):.3f} bits" in first.out
    assert made.root_theta.tensor("blk.2.ffn_up.weight").dtype == torch.float8_e4m3fn
    assert isinstance(made.root_theta.tensor("blk.0.attn_k.weight"), stl.PrimitiveTensor)


@pytest.mark.parametrize("name", slow_but(FAMILIES[:2], FAMILIES))
@torch.no_grad()
def test_own_samples_are_as_likely_as_transformers_expects(name, tmp_path):
    """Of true samples, the mean surprise is the mean entropy."""
    model = Model.of(stl.load(families.write(name, tmp_path)))
    written = torch.tensor(own_samples(model, 12, 40))
    logs = reference_model(tmp_path)(written).logits[:, :-1].log_softmax(-1)
    excess = (logs.exp() * logs).sum(-1) - logs.gather(-1, written[:, 1:, None])[..., 0]
    unrelated = (logs.exp() * logs).sum(-1) - logs.mean(-1)
    assert excess.mean().abs() < 4 * excess.std() / excess.numel() ** 0.5 < unrelated.mean()


def test_with_no_file_the_model_writes_seeded_samples_and_says_so(llama, caplog):
    sizes = {"calibration_samples": 3, "calibration_length": 12}
    first, report = quantize_with_report(llama, "fp8-static", **sizes)
    assert "the model writes its own samples: 3 of 12 tokens" in caplog.text
    assert report.calibration_tokens == 36
    torch.manual_seed(5)
    assert stl.quantize(llama, "fp8-static", **sizes).fingerprint() == first.fingerprint()
