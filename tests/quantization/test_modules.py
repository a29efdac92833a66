"""quantize_module, to_dataset and load_module, against plain torch."""

import copy
import itertools

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import sharktank_like as stl
from sharktank_like.bundle.scheme_catalog import SCHEME_NAMES, SCHEMES
from sharktank_like.models.theta_linear import ThetaLinear
from sharktank_like.quantization import module_calibration
from sharktank_like.quantization.module_datasets import load_module, to_dataset
from sharktank_like.quantization.modules import quantize_module
from sharktank_like.quantization.statistics import Statistics

CALIBRATED = [name for name, scheme in SCHEMES.items() if scheme.needs_calibration]


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(got, exact):
    return float((got.float() - exact.float()).norm() / exact.float().norm())


def schemes_of(model):
    return {n: m.scheme for n, m in model.named_modules() if isinstance(m, ThetaLinear)}


def quantized(model, scheme, examples, **flags):
    calibration = examples if scheme in CALIBRATED else None
    return quantize_module(model, scheme, calibration=calibration, **flags)


def mlp():
    return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 24))


def with_outliers(tokens):
    x = torch.randn(tokens, 64)
    x[:, [3, 17, 40]] *= 30
    return x


class Branches(nn.Module):
    """Two layers read one input, a third reads it after it was changed, and one never runs."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.idle = (nn.Linear(64, n) for n in (16, 8, 8, 8))

    def forward(self, x):
        return torch.cat([self.a(x), self.b(input=x), self.c(x.mul_(2))], -1)


def fake_fp8(x, amax):
    scale = amax / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def fake_int4(weight):
    low, high = weight.amin(1, keepdim=True), weight.amax(1, keepdim=True)
    scale = ((high - low) / 15).half().float()
    zero = (-low / scale).round()
    return (((weight / scale).round() + zero).clamp(0, 15) - zero) * scale


def fake_int8(x):
    scale = row_amax(x) / 127
    return (x / scale).round() * scale


def row_amax(x):
    return x.abs().amax(-1, keepdim=True)


def fake_linear(scheme, layer, x):
    w = layer.weight
    per_tensor = fake_fp8(x, x.abs().max()), fake_fp8(w, w.abs().max())
    x, w = {
        "none": (x, w),
        "fp8": (fake_fp8(x, row_amax(x)), fake_fp8(w, row_amax(w))),
        "fp8-tensor": per_tensor,
        "fp8-static": per_tensor,
        "fp8-weight": (x, fake_fp8(w, row_amax(w))),
        "int8": (x, fake_int8(w)),
        "w8a8": (fake_int8(x), fake_int8(w)),
        "int4": (x, fake_int4(w)),
    }[scheme]
    return functional.linear(x, w, layer.bias)


@pytest.mark.parametrize(
    "scheme", ["none", "fp8", "fp8-tensor", "fp8-static", "fp8-weight", "int8", "int4"]
)
def test_a_bare_layer_rounds_as_plain_torch_does(scheme):
    layer, x = nn.Linear(64, 24), torch.randn(5, 7, 64)
    torch.testing.assert_close(quantized(layer, scheme, x)(x), fake_linear(scheme, layer, x))


@pytest.mark.parametrize("shape", [(), (9,), (32, 23), (2, 3, 5), (0,)])
@pytest.mark.parametrize("scheme", ["fp8", "fp8-tensor"])
def test_leading_shapes_are_kept_when_only_some_layers_are_quantized(scheme, shape):
    model, x = mlp(), torch.randn(64, *shape).movedim(0, -1)
    result = quantize_module(model, scheme, exclude=["2"])
    assert type(result) is nn.Sequential and type(result[2]) is nn.Linear
    assert result(x).shape == (*shape, 24)
    if x.numel():
        torch.testing.assert_close(result(x), model[1:](fake_linear(scheme, model[0], x)))


@pytest.mark.parametrize(
    ("scheme", "plain"),
    [("smoothquant", "w8a8"), ("awq", "int4"), ("gptq", "int4"), ("awq+gptq", "int4")],
)
def test_calibration_beats_plain_rounding(scheme, plain):
    layer, x = nn.Linear(64, 48), with_outliers(200)
    result = quantize_module(layer, scheme, calibration=(with_outliers(128) for _ in range(4)))
    assert error(result(x), layer(x)) < 0.7 * error(fake_linear(plain, layer, x), layer(x))
    assert error(functional.linear(x, result.weight, result.bias), result(x)) < 0.02


def test_layers_with_one_input_share_factors_and_scales(caplog):
    x = with_outliers(300)
    kept = x.clone()
    result = quantize_module(Branches(), "smoothquant", static_activations=True, calibration=x)
    assert x.equal(kept)
    a, b, c = (layer.theta for layer in (result.a, result.b, result.c))
    assert a.tensor("premul_input").as_torch().equal(b.tensor("premul_input").as_torch())
    assert a.tensor("q_input").rounds_like(b.tensor("q_input"))
    assert not a.tensor("q_input").rounds_like(c.tensor("q_input"))
    assert a.tensor("premul_input").name == "a.premul_input"


@pytest.mark.parametrize("scheme", CALIBRATED)
def test_a_layer_that_is_never_reached_is_reported_and_still_works(scheme, caplog):
    model, x = Branches(), torch.randn(100, 64)
    result = quantize_module(model, scheme, calibration=x)
    assert "idle: plain rounding" in caplog.text and "reached it" in caplog.text
    assert 0 < error(result.idle(x), model.idle(x)) < 0.15


def test_a_small_budget_holds_few_statistics_and_changes_nothing(monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))), torch.randn(2, 40, 32)
    whole = to_dataset(quantize_module(model, "gptq", calibration=list(x)))
    calibrator, groups = module_calibration._Calibrator, []
    observe = calibrator.observe

    def watched(self, group):
        groups.append([name for shared in group for name in shared.readers])
        return observe(self, group)

    monkeypatch.setattr(calibrator, "observe", watched)
    budget = 2 * Statistics.bytes_for(32, gram=True)
    monkeypatch.setattr(module_calibration, "_BUDGET_BYTES", budget)
    parts = to_dataset(quantize_module(model, "gptq", calibration=list(x)))
    assert groups == [["0", "1"], ["2", "3"], ["4"]]
    assert parts.fingerprint() == whole.fingerprint()


def test_every_form_of_example_gives_the_same(caplog):
    model, x = mlp(), torch.randn(70, 64)
    keywords = transformers.BatchEncoding({"input": x})
    forms = [x, [x], [(x,)], [[x]], keywords, [keywords], itertools.repeat(x)]
    results = [quantize_module(model, "fp8-static", calibration=form) for form in forms]
    with torch.inference_mode():
        results.append(quantize_module(model, "fp8-static", calibration=x.clone()))
    assert len({to_dataset(result).fingerprint() for result in results}) == 1
    assert "only the first 128 examples" in caplog.text


def architecture(name):
    """A tiny model, and keyword arguments for it."""
    t, tokens = transformers, {"input_ids": torch.randint(50, (3, 24))}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes["intermediate_size"] = 64
    if name == "bert":
        return t.BertForSequenceClassification(t.BertConfig(vocab_size=50, **sizes)), tokens
    if name == "vit":
        config = t.ViTConfig(image_size=16, patch_size=4, **sizes)
        return t.ViTModel(config), {"pixel_values": torch.randn(3, 3, 16, 16)}
    if name == "t5":
        config = t.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
        return t.T5EncoderModel(config), tokens
    if name == "gpt2":
        config = t.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=4)
        return t.GPT2LMHeadModel(config), tokens
    if name == "whisper":
        sizes = {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 64}
        config = t.WhisperConfig(d_model=32, num_mel_bins=8, max_source_positions=20, **sizes)
        encoder = t.models.whisper.modeling_whisper.WhisperEncoder(config)
        return encoder, {"input_features": torch.randn(3, 8, 40)}
    model = nn.Transformer(32, 4, 1, 1, 64, batch_first=True)
    return model, {"src": torch.randn(3, 24, 32), "tgt": torch.randn(3, 24, 32)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["bert", "vit", "t5", "gpt2", "whisper", "torch"])
def test_architectures_run_save_and_load_and_stay_as_they_were(name, dtype, tmp_path):
    model, inputs = architecture(name)
    model.to(dtype)
    inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    before = copy.deepcopy(model)
    exact, blank = before.eval()(**inputs)[0], architecture(name)[0]
    for scheme, most in (("none", 0.02), ("fp8", 0.15), ("smoothquant", 0.05)):
        result = quantized(model, scheme, inputs)
        got = result(**inputs)[0]
        assert type(result) is type(model) and got.dtype == dtype and error(got, exact) < most
        assert not any(isinstance(part, nn.Linear) or part.training for part in result.modules())
        to_dataset(result).save(tmp_path / "module.irpa")
        assert load_module(blank, tmp_path / "module.irpa")(**inputs)[0].equal(got)
    assert all(part.training for part in model.modules()) and not schemes_of(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 12, "vdim": 20, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_attention_computes_what_torchs_does(options):
    model = nn.MultiheadAttention(16, 4, dropout=0.5, **options).eval()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    result = quantize_module(model, "none")
    assert list(schemes_of(result)) == ["q_proj", "k_proj", "v_proj", "out_proj"]
    padding = torch.arange(7) >= torch.tensor([[7], [4], [2]])
    causal = torch.ones(5, 7, dtype=torch.bool).triu(1)
    qkv = [torch.randn(3, n, w) for n, w in ((5, 16), (7, model.kdim), (7, model.vdim))]
    batched = qkv if model.batch_first else [x.transpose(0, 1) for x in qkv]
    calls = [
        (batched, {}),
        (batched, {"attn_mask": causal, "key_padding_mask": padding, "is_causal": True}),
        (batched, {"attn_mask": torch.randn(12, 5, 7), "average_attn_weights": False}),
        (
            [x[1] for x in qkv],
            {"key_padding_mask": padding[1], "attn_mask": causal.repeat(4, 1, 1)},
        ),
    ]
    for (args, keywords), weights in itertools.product(calls, (True, False)):
        keywords = {**keywords, "need_weights": weights}
        torch.testing.assert_close(result(*args, **keywords), model(*args, **keywords))


@pytest.mark.parametrize("exclude", [[], ["self_attn"], ["linear?", "[kv]_proj"]])
def test_torchs_fused_paths_do_not_pass_the_quantizers_by(exclude):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
    x, padding = torch.randn(2, 6, 32), torch.arange(6) >= torch.tensor([[6], [3]])
    result = quantize_module(model, exclude=exclude)
    got = result(x, src_key_padding_mask=padding)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        torch.testing.assert_close(got, result(x, src_key_padding_mask=padding))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    assert not got.allclose(
        quantize_module(model, "fp8-weight", exclude=exclude)(x, None, padding), atol=1e-3
    )


def test_attention_can_be_exported():
    model = quantize_module(nn.MultiheadAttention(16, 4, batch_first=True), "none")
    x = torch.randn(2, 5, 16)
    program = torch.export.export(model, (x, x, x, None, False)).module()
    torch.testing.assert_close(program(x, x, x, None, False)[0], model(x, x, x)[0])


def test_shared_layers_and_tied_weights():
    table, shared, head = nn.Embedding(20, 32), nn.Linear(32, 32), nn.Linear(32, 20, bias=False)
    head.weight = table.weight
    model, tokens = nn.Sequential(table, shared, nn.Tanh(), shared, head), torch.arange(20)
    result = quantize_module(model, "awq", calibration=tokens)
    assert result[1] is result[3] and result[0].weight.equal(table.weight)
    assert load_module(model, to_dataset(result))(tokens).equal(result(tokens))
    assert schemes_of(quantize_module(model, exclude=["3"])) == {"4": "fp8"}
    dataset = to_dataset(quantize_module(model, exclude=["4"]))
    loaded = load_module(model, dataset)
    assert loaded[4].weight is loaded[0].weight and "4.weight" not in dataset.root_theta


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_layers_with_behaviour_of_their_own_are_left_alone(caplog):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Plain(nn.Linear):
        def reset_parameters(self):
            nn.init.eye_(self.weight)

    hooked = nn.Linear(8, 8)
    hooked.register_forward_hook(lambda module, args, y: y + 1)
    with torch.enable_grad():
        old, new = nn.utils.weight_norm, nn.utils.parametrizations.weight_norm
        normed = old(nn.Linear(8, 8)), new(nn.Linear(8, 8))
    model = nn.Sequential(Doubled(8, 8), hooked, *normed, Plain(8, 8, bias=False))
    model[4].note = "kept"
    result, x = quantize_module(model, "int8"), torch.randn(3, 8)
    assert schemes_of(result) == {"4": "int8"} and result[4].note == "kept"
    torch.testing.assert_close(result(x), model(x))
    for reason in ("0: left as it is, since it has its own forward", "hooks", "parametrizations"):
        assert reason in caplog.text
    assert load_module(model, to_dataset(result))(x).equal(result(x))


def test_patterns_and_quantizing_again(caplog):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    result = quantize_module(model, "int4", exclude="1", override={"[12]": "int8"}, group_size=8)
    schemes = schemes_of(result)
    assert "1" not in schemes and (schemes["2"], schemes["11"]) == ("int8", "int4")
    assert to_dataset(result).properties["quantization_scheme"] == "int4, int8"
    wrapped = quantize_module(nn.Sequential(result))
    assert schemes_of(wrapped) == {f"0.{n}": s for n, s in (schemes | {"1": "none"}).items()}
    assert wrapped[0][2].theta.tensor("weight").name == "0.2.weight"
    assert result[2].theta.tensor("weight").name == "2.weight" and not caplog.text
    assert set(schemes_of(quantize_module(result, "fp8")).values()) == {"fp8"}
    assert "11 layers were quantized already" in caplog.text


@pytest.mark.parametrize(
    ("scheme", "flags", "message"),
    [
        ("fp8", {"quantize_kv": "fp8"}, "quantize_kv does not apply"),
        ("fp8", {"quantize_head": True}, "quantize_head does not apply"),
        ("fp8", {"calibration_length": 4}, "calibration_length does not apply"),
        ("fp8", {"exclude": ["head"]}, "'head' matches no layer"),
        ("fp8", {"override": {"1": "int8"}}, "'1' matches no layer that can be"),
        ("fp8", {"exclude": ["*"]}, "every linear layer is excluded"),
        ("fp8", {"exlude": ["0"]}, "did you mean 'exclude'"),
        (None, {"group_size": 8}, "integers in groups"),
        ("awq", {}, "awq takes its scales from example inputs"),
        ("awq", {"calibration": "text.txt"}, "calibration should be example inputs"),
        ("awq", {"calibration": ["some text"]}, "example 1 should be a tensor"),
        ("awq", {"calibration": []}, "no examples"),
        ("awq", {"calibration": [torch.ones(64), {"y": 1}]}, "fails on calibration example 2"),
        ("awq", {"calibration": torch.ones(63)}, "example 1: .* 63 channels"),
        ("awq", {"calibration": torch.full((64,), torch.nan)}, "input of 0 holds NaN"),
    ],
)
def test_bad_arguments_are_refused(scheme, flags, message):
    with pytest.raises(stl.InputError, match=message):
        quantize_module(mlp(), scheme, **flags)


def test_bad_models_are_refused():
    for value, scheme in itertools.product((torch.nan, torch.inf), ("fp8", "gptq")):
        model = mlp()
        model[2].weight[1, 1] = value
        with pytest.raises(stl.InputError, match=r"2\.weight holds NaN"):
            quantized(model, scheme, torch.ones(64))
    for model, message in (
        (nn.Conv2d(3, 8, 3), r"no linear layer.*weight \[8, 3, 3, 3\]"),
        (mlp().to("meta"), "0.weight is on meta"),
        (nn.LazyLinear(3), "weight has no values yet"),
        ("bert", "should be a torch.nn.Module"),
    ):
        with pytest.raises(stl.InputError, match=message):
            quantize_module(model)


@pytest.mark.parametrize("scheme", SCHEME_NAMES)
def test_every_way_of_copying_keeps_every_bit(scheme, tmp_path):
    x = with_outliers(100)
    result = quantized(mlp(), scheme, x)
    to_dataset(result).save(tmp_path / "mlp.irpa")
    other = quantized(mlp(), scheme, x)
    sibling, earlier = copy.deepcopy(other), other(x)
    copies = [load_module(mlp().to("meta"), tmp_path / "mlp.irpa"), copy.deepcopy(result).eval()]
    torch.save(result, tmp_path / "mlp.pt")
    copies.append(torch.load(tmp_path / "mlp.pt", weights_only=False))
    if other.state_dict().keys() == result.state_dict().keys():  # factors are not always kept
        other.load_state_dict(result.state_dict())
        copies.append(other)
    assert all(each(x).equal(result(x)) for each in copies) and sibling(x).equal(earlier)


def test_conversions_work_or_are_refused():
    model, x = mlp(), torch.randn(4, 64)
    result = quantize_module(model)
    halved = copy.deepcopy(result).half()
    assert halved[0].weight.dtype == halved[0].bias.dtype == torch.float16
    assert result[0].weight.dtype == torch.float32 and error(halved(x.half()), result(x)) < 0.05
    assert load_module(model, to_dataset(halved))[0].weight.dtype == torch.float16
    with pytest.raises(stl.InputError, match="on the CPU"):
        result.to("meta")
    with pytest.raises(RuntimeError, match=r"0\.weight is not stored as in this module"):
        quantize_module(model, "fp8-weight").load_state_dict(result.state_dict())


def test_a_plain_module_saves_with_its_buffers():
    def make():
        return nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Linear(5, 2))

    model, x = make(), torch.randn(8, 3, 6)
    model(x)
    dataset = to_dataset(model)
    assert dataset.root_theta.flatten().keys() == model.state_dict().keys()
    assert load_module(make(), dataset)(x).equal(model.eval()(x))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"0.weight": None}, "0.weight is missing"),
        ({"0.bias": None}, "0.bias is missing"),
        ({"2.bias": None}, "2.bias is missing"),
        ({"0.weight": torch.ones(3, 3)}, r"0.weight has the shape \[3, 3\], not \[32, 64\]"),
        ({"2.bias": torch.ones(3)}, r"2.bias has the shape \[3\], not \[24\]"),
        ({"0.extra": torch.ones(3)}, "0.extra is not part of this model"),
        ({"2.bias": torch.full((24,), torch.nan)}, "2.bias holds NaN"),
    ],
)
def test_a_dataset_that_does_not_fit_is_refused(changes, message):
    dataset = to_dataset(quantize_module(mlp(), exclude=["2"]))
    leaves = {k: v for k, v in (dataset.root_theta.flatten() | changes).items() if v is not None}
    with pytest.raises(stl.InputError, match=message):
        load_module(mlp(), stl.Dataset(dataset.properties, stl.Theta(leaves)))


def test_a_modules_dataset_is_not_taken_for_a_decoders(tmp_path, command):
    path = tmp_path / "mlp.irpa"
    to_dataset(quantize_module(mlp())).save(path)
    for use in (stl.LLM, stl.quantize, lambda source: stl.build(source, tmp_path / "out")):
        with pytest.raises(stl.InputError, match="load_module"):
            use(path)
    shown = command("inspect", path)
    assert shown.status == 0 and "Sequential" in shown.out and "float8_e4m3fn[32, 64]" in shown.out
    with pytest.raises(stl.InputError, match="not a torch module's"):
        load_module(mlp(), stl.Dataset({}, stl.Theta({})))
