import subprocess
import sys
from collections import defaultdict

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.scheme_catalog import FORMATS, SCHEMES
from sharktank_like.quantization import gptq
from sharktank_like.quantization.grids import Grid, GridFitter
from sharktank_like.quantization.rounding import grouped_tensor, round_weight
from sharktank_like.quantization.statistics import Statistics
from sharktank_like.types.layouts import GroupedLayout
from tests.helpers.calibrating import (
    CALIBRATED,
    SAMPLES,
    logits,
    quantize_with_report,
    skip_rounding,
    write_samples,
)
from tests.helpers.common import (
    edited_copy,
    error,
    random_tokens,
    reference_logits,
    reference_model,
    with_leaves,
    write_llama,
)

FITTER = GridFitter(GroupedLayout(4, 32, has_zero=True), torch.float16)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return write_samples(tmp_path_factory.mktemp("samples"))


@pytest.fixture(scope="module")
def spiky(llama, tmp_path_factory):
    """As in trained models, a few channels of each norm are far larger than the rest."""

    def add_outliers(state):
        for name, tensor in state.items():
            if name.endswith("layernorm.weight"):
                tensor[::17] *= 30
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                tensor /= 8

    return edited_copy(llama, tmp_path_factory.mktemp("spiky") / "model", tensors=add_outliers)


def correlated(count, width):
    torch.manual_seed(0)
    return torch.randn(count, width) @ torch.randn(width, width) * torch.rand(width)


def statistics_of(x, in_float_model=None):
    statistics = Statistics(x.shape[1], x.device, gram=True, drift=in_float_model is not None)
    statistics.add(x, in_float_model)
    return statistics


@torch.no_grad()
def test_static_scales_are_the_ranges_that_transformers_sees(llama, samples):
    model, seen = reference_model(llama), defaultdict(list)
    layer = model.model.layers[2]
    modules = {
        "attn_k": layer.self_attn.k_proj,
        "attn_output": layer.self_attn.o_proj,
        "ffn_down": layer.mlp.down_proj,
        "ffn_up": layer.mlp.up_proj,
    }
    for node, module in modules.items():
        inputs = seen[f"{node}.q_input"]
        module.register_forward_pre_hook(lambda _, x, to=inputs: to.append(x[0].abs().max() / 448))
    for tokens in SAMPLES:
        cache = model(torch.tensor([tokens])).past_key_values.layers[2]
        seen["attn_k.q_cache"].append(cache.keys.abs().amax((0, 2, 3)) / 127)
        seen["attn_v.q_cache"].append(cache.values.abs().amax((0, 2, 3)) / 127)
    block = stl.quantize(llama, "fp8-static", quantize_kv="int8", **samples).root_theta("blk", 2)
    for name, scales in seen.items():
        assert error(block.tensor(name).scale, torch.stack(scales).amax(0)) < 1e-5


def test_the_caches_scales_follow_rescaled_values(spiky, samples, monkeypatch):
    skip_rounding(monkeypatch)
    together = stl.quantize(spiky, "awq", quantize_kv="fp8", **samples)
    in_turn = stl.quantize(
        stl.quantize(spiky, "awq", **samples), "none", quantize_kv="fp8", **samples
    )
    unscaled = stl.quantize(spiky, "none", quantize_kv="fp8", **samples)
    got, expected, other = (
        torch.cat([d.root_theta.tensor("blk", n, "attn_v.q_cache").scale for n in range(3)])
        for d in (together, in_turn, unscaled)
    )
    assert error(got, expected) < 1e-5 < 1e-2 < error(got, other)


@pytest.mark.parametrize("scheme", ["smoothquant", "awq"])
@pytest.mark.parametrize("exclude", [[], ["attn_k", "attn_v", "ffn_up"]])
def test_rescaling_alone_changes_no_logit(spiky, samples, monkeypatch, scheme, exclude):
    skip_rounding(monkeypatch)
    rescaled = stl.quantize(spiky, scheme, exclude=exclude, quantize_head=True, **samples)
    assert error(logits(rescaled), reference_logits(spiky, SAMPLES[-1])) < 1e-5
    before, after = stl.load(spiky).root_theta("blk", 1), rescaled.root_theta("blk", 1)
    for node in ("attn_q", "attn_output", "ffn_gate", "ffn_down", *exclude):
        old, new = (theta.tensor(node, "weight").dequantize() for theta in (before, after))
        assert new.equal(old) == (node in exclude)
    assert sum("premul_input" in name for name in after.flatten()) == (4 if exclude else 0)


def test_calibrating_again_respects_premultipliers_and_a_cache(spiky, samples, monkeypatch):
    skip_rounding(monkeypatch)
    once = stl.quantize(spiky, "smoothquant", exclude="ffn_up", quantize_kv="fp8", **samples)
    twice = stl.quantize(once, "awq", **samples)
    assert error(logits(twice, [5, 6, 7]), logits(once, [5, 6, 7])) < 1e-5
    assert "blk.0.attn_output.premul_input" in twice.root_theta
    assert "blk.0.ffn_down.premul_input" not in twice.root_theta


def test_calibration_beats_plain_rounding_on_other_tokens(spiky, samples):
    tokens = random_tokens(100, seed=99)
    reference = reference_logits(spiky, tokens)

    def loss(dataset):
        return error(logits(dataset, tokens), reference)

    plain = loss(stl.quantize(spiky, "int4"))
    for scheme in ("awq", "gptq", "awq+gptq"):
        assert loss(stl.quantize(spiky, scheme, **samples)) < 0.85 * plain
    int8 = stl.quantize(spiky, "int8")
    nodes = [name for name, leaf in int8.root_theta.flatten().items() if "scale" in leaf.planes]
    quantizer = stl.DynamicScaledQuantizer(dtype=torch.int8)
    unsmoothed = with_leaves(int8, {n.replace("weight", "q_input"): quantizer for n in nodes})
    assert loss(stl.quantize(spiky, "smoothquant", **samples)) < 0.6 * loss(unsmoothed)


def test_gptq_is_the_least_squares_update_after_each_column():
    """The reference solves for the remaining columns anew each time, in f64."""
    statistics, weight = statistics_of(correlated(400, 150)), torch.randn(20, 150)
    grid = FITTER.spanning(weight)
    like = grouped_tensor(FITTER.codes(weight, grid), grid, FITTER)
    codes = gptq.Compensation.of(statistics).round(weight, like).unpacked_plane("codes").float()
    gram, exact = gptq.damped_gram(statistics).double(), weight.double()
    order, current = gram.diagonal().argsort(descending=True), exact.clone()
    for count, column in enumerate(order, 1):
        scale, zero = grid.scale[:, column // 32, 0], grid.zero[:, column // 32, 0]
        ideal = (current[:, column] / scale + zero).clamp(0, 15)
        assert (codes[:, column] - ideal).abs().max() < 0.501
        current[:, column] = (codes[:, column] - zero) * scale
        done, left = order[:count], order[count:]
        pull = gram[left][:, done] @ (exact - current)[:, done].T
        current[:, left] = exact[:, left] + torch.linalg.solve(gram[left][:, left], pull).T


@pytest.mark.parametrize("name", FORMATS)
def test_gptq_lowers_the_error_in_every_format_and_changes_only_codes(name):
    x, weight = correlated(2000, 160), torch.randn(48, 160)
    plain = round_weight(stl.PrimitiveTensor(weight), FORMATS[name])
    rounded = gptq.Compensation.of(statistics_of(x)).round(weight, plain)
    assert (rounded.layout, rounded.plane_types) == (plain.layout, plain.plane_types)
    assert rounded.planes["scale"] is plain.planes["scale"]
    got, other = (error(x @ t.dequantize().T, x @ weight.T) for t in (rounded, plain))
    assert got < 0.8 * other


@pytest.mark.parametrize("symmetric", [False, True])
def test_each_group_keeps_the_grid_on_which_gptq_loses_least(symmetric):
    """With one group to a row, every grid can be tried by itself."""
    fitter = GridFitter(GroupedLayout(4, 32, center=8), torch.float16) if symmetric else FITTER
    statistics, weight = statistics_of(correlated(400, 32)), torch.randn(50, 32)
    compensation, gram = gptq.Compensation.of(statistics, 32), gptq.damped_gram(statistics)

    def losses(rounded):
        change = rounded.dequantize() - weight
        return (change @ gram * change).sum(1)

    grids, tried = fitter.candidates(*fitter.grouped(weight).aminmax(dim=2, keepdim=True)), []
    for scale, zero in zip(grids.scale, grids.zero, strict=True):
        grid = Grid(scale, zero, 15)
        like = grouped_tensor(fitter.codes(weight, grid), grid, fitter)
        tried.append(losses(compensation.round(weight, like)))
    best = losses(compensation.round_groups(weight, fitter))
    assert torch.allclose(best, torch.stack(tried).amin(0), rtol=1e-3)


@pytest.mark.parametrize("slab_rows", [(), (40, 50), (3, 87)])
def test_trying_grids_beats_fixed_ones_with_a_short_group_too(slab_rows):
    torch.manual_seed(0)
    x, weight = torch.randn(2000, 100) + torch.randn(2000, 1), torch.randn(90, 100)
    statistics = statistics_of(x)
    slabs = gptq.Compensation.of_rows([torch.eye(rows) for rows in slab_rows])
    grid = FITTER.spanning(weight)
    like = grouped_tensor(FITTER.codes(weight, grid), grid, FITTER)
    fixed = gptq.Compensation.of(statistics).round(weight, like, slabs)
    tried = gptq.Compensation.of(statistics, 32).round_groups(weight, FITTER, slabs)
    assert (tried.layout, tried.plane_types) == (like.layout, like.plane_types)
    got, other = (error(x @ t.dequantize().T, x @ weight.T) for t in (tried, fixed))
    assert got < 0.95 * other


def test_rows_make_up_for_each_other_where_their_outputs_are_alike():
    x, weight = correlated(2000, 64), torch.randn(90, 64)
    gradients = [torch.randn(500, 4) @ torch.randn(4, size) for size in (40, 50)]
    plain = round_weight(stl.PrimitiveTensor(weight), FORMATS["fp8"])
    slabs = gptq.Compensation.of_rows([g.T @ g for g in gradients])

    def loss(*slabs):
        change = gptq.Compensation.of(statistics_of(x)).round(weight, plain, slabs).dequantize()
        return (torch.block_diag(*gradients) @ (change - weight) @ x.T).square().sum()

    assert loss(*slabs) < 0.5 * loss()


@pytest.mark.parametrize(
    ("methods", "name"),
    [
        ("gptq", "fp8-weight"),
        ("gptq", "int8"),
        ("awq", "int8"),
        ("smoothquant+gptq", "int8-w8a8"),
        ("awq+gptq", "int3"),
        ("smoothquant", "int5"),
        ("awq+gptq", "mxfp4"),
        ("gptq", "nvfp4"),
        ("smoothquant+gptq", "nvfp4-w4a4"),
    ],
)
def test_methods_go_with_any_format(spiky, samples, methods, name):
    tokens = random_tokens(100, seed=99)
    plain, better = (stl.quantize(spiky, s, **samples) for s in (name, f"{name}+{methods}"))
    weights = [d.root_theta.tensor("blk.1.attn_q.weight") for d in (plain, better)]
    assert weights[0].storage == weights[1].storage
    reference = reference_logits(spiky, tokens)
    assert error(logits(better, tokens), reference) < 0.9 * error(logits(plain, tokens), reference)


def test_gptq_makes_up_for_half_of_the_earlier_error(monkeypatch):
    monkeypatch.setattr(gptq, "damped_gram", lambda statistics: statistics.gram)
    torch.manual_seed(0)
    x, weight = torch.randn(4000, 24) * (1 + torch.rand(24)), torch.randn(10, 24)
    in_float_model = x + 0.1 * x @ torch.randn(24, 24)
    statistics = statistics_of(x, in_float_model)
    best = torch.linalg.lstsq(x, in_float_model @ weight.T).solution.T
    corrected = gptq.Compensation.of(statistics).corrected(weight, statistics)
    assert error(corrected - weight, (best - weight) / 2) < 1e-3


def test_clipping_lowers_every_rows_error():
    x, weight = correlated(400, 100), torch.randn(600, 100)
    grid = FITTER.clipped(weight, x.T @ x)
    clipped = grid.nearest(FITTER.grouped(weight)).flatten(1)[:, :100]
    ratios = ((clipped - weight) @ x.T).norm(dim=1) / (
        (FITTER.rounded(weight) - weight) @ x.T
    ).norm(dim=1)
    assert ratios.max() < 1.0001
    assert ratios.mean() < 0.9


@pytest.mark.parametrize("scheme", CALIBRATED)
def test_eight_tokens_with_a_dead_channel_and_twins(tmp_path, scheme, caplog):
    def degenerate(state):
        state["model.embed_tokens.weight"][:, 2] = state["model.embed_tokens.weight"][:, 1]
        state["model.layers.0.input_layernorm.weight"][:3] = torch.tensor([0.0, 1.0, 1.0])

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = edited_copy(write_llama(tmp_path / "a", **sizes), tmp_path / "b", tensors=degenerate)
    samples = write_samples(tmp_path, [random_tokens(8)])
    dataset, report = quantize_with_report(source, scheme, **samples)
    assert error(logits(dataset), logits(source)) < (0.4 if "w4a4" in scheme else 0.3)
    if SCHEMES[scheme].codes == "int4":
        assert "blk.0.attn_v: plain rounding of the columns whose input was always 0" in str(report)
        assert "fewer tokens than input channels" in caplog.text


def test_a_failed_factorization_is_reported(llama, samples, monkeypatch, caplog):
    monkeypatch.setattr(gptq, "damped_gram", lambda statistics: -statistics.gram)
    assert logits(stl.quantize(llama, "gptq", **samples)).equal(logits(stl.quantize(llama, "int4")))
    assert "and 18 more: plain rounding, as its XᵀX could not be factorized" in caplog.text


@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_scales_that_f16_cannot_hold_are_f32(llama, samples, caplog, size):
    name, weight = "blk.2.ffn_down.weight", torch.randn(72, 100) * size
    theta = stl.quantize(with_leaves(stl.load(llama), {name: weight}), "gptq", **samples).root_theta
    assert error(theta.tensor(name).dequantize(), weight) < 0.2
    assert "blk.2.ffn_down: f32 scales" in caplog.text


def test_an_overflow_is_named(llama, samples):
    damaged = with_leaves(stl.load(llama), {"blk.1.ffn_up.weight": torch.full((100, 72), 3e38)})
    with pytest.raises(stl.InputError, match=r"sample 1 overflows f32 in blk\.1"):
        stl.quantize(damaged, "fp8-static", **samples)


@pytest.mark.parametrize("scheme", CALIBRATED)
def test_the_same_inputs_give_the_same_bytes_and_spare_a_tied_embedding(tmp_path, samples, scheme):
    source = stl.load(write_llama(tmp_path, tie_word_embeddings=True, num_hidden_layers=1))
    fingerprint, paths = source.fingerprint(), [tmp_path / "a.irpa", tmp_path / "b.irpa"]
    for seed, path in enumerate(paths):
        torch.manual_seed(seed)
        made = stl.quantize(source, scheme, quantize_head=True, quantize_kv="int8", **samples)
        made.save(path)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert source.fingerprint() == fingerprint
    saved = stl.load(paths[0])
    assert logits(saved).equal(logits(made))
    assert 0 < error(logits(saved), logits(source)) < (0.4 if "w4a4" in scheme else 0.25)
    tables = (d.root_theta.tensor("token_embd.weight").dequantize() for d in (saved, source))
    assert torch.equal(*tables)
    assert isinstance(saved.root_theta.tensor("output.weight"), stl.PlanarQuantizedTensor)


def test_calibrated_and_plain_schemes_mix(spiky, samples):
    override = {"blk.0": "fp8", "attn_k": "smoothquant", "ffn_down": "gptq", "blk.2": "int4"}
    mixed = stl.quantize(spiky, "awq", override=override, static_activations=True, **samples)
    theta, plain = mixed.root_theta, stl.quantize(spiky, "int4").root_theta
    assert isinstance(theta.tensor("blk.1.attn_k.q_input"), stl.StaticScaledQuantizer)
    assert isinstance(theta.tensor("blk.0.attn_q.q_input"), stl.DynamicScaledQuantizer)
    assert torch.equal(*(t.tensor("blk.2.ffn_up.weight").dequantize() for t in (theta, plain)))
    assert error(logits(mixed), logits(spiky)) < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "fp8-static", "quantize_kv": "fp8"},
        {"scheme": "smoothquant", "quantize_kv": "int8"},
        {"scheme": "smoothquant", "static_activations": True},
        {"scheme": "awq+gptq", "exclude": "ffn_up", "quantize_head": True},
        {"scheme": "gptq", "symmetric": True, "group_size": -1},
    ],
    ids=str,
)
def test_calibrated_schemes_build(spiky, samples, tmp_path, options):
    assert stl.build(spiky, tmp_path / "out", **options, **samples).passed


_PEAK_MEMORY = """
import pathlib, re, sys, threading
from sharktank_like.tools import cli

peak, finished = 0, threading.Event()

def watch():
    global peak
    while not finished.wait(0.002):
        status = pathlib.Path("/proc/self/status").read_text()
        peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]))

threading.Thread(target=watch).start()
try:
    assert cli.main(sys.argv[1:]) == 0
finally:
    finished.set()
print(peak)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("scheme", ["fp8-static", pytest.param("awq+gptq", marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_depth(tmp_path, scheme):
    """Keeping even the 8-bit codes of the 14 further blocks would take 55 MB, or 25% more."""
    sizes = {"hidden_size": 576, "intermediate_size": 1792, "num_hidden_layers": 1}
    one = stl.load(write_llama(tmp_path / "one", torch.float16, **sizes))
    samples, peaks = write_samples(tmp_path, [random_tokens(16)])["calibration"], []
    for depth in (2, 16):
        config = one.properties["config"] | {"blocks": one.properties["config"]["blocks"] * depth}
        tree = one.root_theta.tree | {"blk": dict.fromkeys(range(depth), one.root_theta("blk", 0))}
        stl.Dataset({"config": config}, stl.Theta(tree)).save(source := tmp_path / "in.irpa")
        flags = ["-o", tmp_path / "out.irpa", "--scheme", scheme, "--calibration", samples]
        words = [sys.executable, "-c", _PEAK_MEMORY, "quantize", source, *flags]
        peaks.append(int(subprocess.check_output(words).split()[-1]))
    assert peaks[1] < 1.15 * peaks[0], peaks
