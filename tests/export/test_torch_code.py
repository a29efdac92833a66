"""Torch code of many kinds compiles to what eager computes, or is refused by name and line."""

import inspect
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import sharktank_like as stl
from tests.helpers.common import apart, randomize, slow_but
from tests.helpers.modules import Function, assert_close

Pair = namedtuple("Pair", "first second")


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU())
        self.depthwise = nn.Conv2d(6, 6, 3, padding=1, groups=6)
        self.rest = nn.Sequential(nn.GroupNorm(2, 6), nn.MaxPool2d(3, 1, 1), nn.Conv2d(6, 4, 1))
        self.line = nn.Conv1d(16, 3, 3, padding=2, dilation=2)

    def forward(self, x):
        y = self.rest(self.depthwise(self.stem(x[:, None])))
        return functional.adaptive_avg_pool2d(y, 1), self.line(x.transpose(1, 2))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.empty(16, 16)), nn.RMSNorm(16)
        self.register_buffer("steps", torch.arange(16.0), persistent=False)
        self.offset = torch.tensor(0.25, dtype=torch.float64)

    def forward(self, x):
        y = self.norm(functional.linear(x, self.weight)) @ self.weight
        return y @ self.weight.T[:, :3] + self.steps[:3] + self.offset, self.weight


def attention(x):
    q = x.unflatten(-1, (4, 4)).transpose(1, 2)
    k, seen = q[:, :2].sin(), x[:, None, None, :, 0] > 0
    sdpa = functional.scaled_dot_product_attention
    return (
        sdpa(q, k, k * 2, is_causal=True, enable_gqa=True),
        sdpa(q, q, q, seen, scale=0.3),
        sdpa(x, x, x[..., :5]),
        (q @ q.transpose(-1, -2)).softmax(-1) @ q,
    )


def in_place(x):
    y = x.clone()
    y[..., :4] += 1
    y[:, 0] = 0
    return y.masked_fill_(x > 1, -1).mul_(2)


def by_size(x):
    length = x.shape[1]
    places = torch.arange(length)
    return x / length**0.5, torch.ones(length, length).tril(), places * length, x.flatten(0, 1)


def picking(x):
    rows, best = torch.arange(x.shape[0]), x[..., 0].argmax(-1)
    cube = x.unflatten(-1, (4, 4))
    return (
        x[rows, best],
        x[rows, :, -1 - best % 16],
        cube[:, best, best % 4],
        cube[:, best, :, rows % 4],
    )


CODE = {
    "picking": picking,
    "slices": lambda x: torch.cat([x + x, x[..., ::2], x.flip(1), x[:, -1:].expand_as(x)], -1),
    "in place": in_place,
    "by size": by_size,
    "attention": attention,
    "results": lambda x: {"a": Pair(x, x.sum()), 3: [x > 0, x.argmax(-1), x.half(), "text", x]},
    "activations": lambda x: [
        f(x * 4)
        for f in (functional.mish, functional.softplus, functional.elu, functional.hardswish)
    ],
    "functions": lambda x: [x.tanh(), x.erf(), x.abs().log1p(), x.abs() ** 1.5, x.round(), x % 0.7],
    "large angles": lambda x: [(x.round() * 5000).sin(), (x.round() * 5000).cos()],
    "reductions": lambda x: [x.cumsum(1), x.logsumexp(1), x.std(-1), x.norm(dim=1), *x.max(1)],
    "sorting": lambda x: [*x.sort(-1), *x.topk(3), x.gather(-1, x.argsort(-1))],
    "products": lambda x: [torch.einsum("bld,bmd->blm", x, x), x @ x[0, 0], x.mT @ x],
    "padding": lambda x: [functional.pad(x, (2, 1), mode) for mode in ("constant", "reflect")],
    "integers": lambda x: [(x * 9).long() // 2, (x * 9).int() % 3, ~(x > 0) ^ (x < 1)],
    "resizing": lambda x: [functional.interpolate(x, scale_factor=2), x.repeat(1, 2, 1)],
    "rolling": lambda x: [
        x.roll(3, -1),
        torch.stack(x.chunk(2, -1), -1),
        x.repeat_interleave(2, 2),
    ],
    "scattering": lambda x: [
        x.scatter(-1, x.argmax(-1, True), 0),
        functional.one_hot(x.argmax(-1), 16),
    ],
    "convolutions": Convolutions,
    "stored tensors": Tied,
}


def inputs(batch, length, dtype=torch.float32):
    return torch.randn(batch, length, 16, generator=torch.Generator().manual_seed(1)).to(dtype)


def build(module, folder, x=None, **options):
    x = inputs(2, 7) if x is None else x
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: Dim.AUTO, 1: Dim.AUTO}
    options = {"dynamic_shapes": shapes, "scheme": "none"} | options
    stl.build_module(module, (x,), folder / "out", **options)
    return stl.CompiledModule(folder / "out")


@pytest.mark.parametrize("name", slow_but(["slices", "attention", "stored tensors"], CODE))
def test_it_computes_what_eager_does(name, tmp_path):
    module = randomize(CODE[name]() if inspect.isclass(CODE[name]) else Function(CODE[name]))
    compiled = build(module, tmp_path)
    for x in (inputs(3, 12), -inputs(3, 12)):
        assert_close(compiled(x), module(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_of_16_bits(dtype, tmp_path):
    layers = nn.Linear(16, 32), nn.Tanh(), nn.LayerNorm(32), Function(lambda x: x * x.sigmoid())
    module, x = randomize(nn.Sequential(*layers)).to(dtype), inputs(3, 12, dtype)
    assert_close(build(module, tmp_path, inputs(2, 7, dtype))(x), module(x), 0.02)


@pytest.mark.slow
def test_a_recurrent_layer_of_a_fixed_length(tmp_path):
    module, x = randomize(nn.LSTM(16, 8, batch_first=True)), inputs(2, 3)
    assert_close(build(module, tmp_path, x, dynamic_shapes=None)(-x), module(-x))


@pytest.mark.slow
def test_a_size_that_the_code_cannot_take_is_refused_when_it_is_called(tmp_path):
    compiled = build(Function(lambda x: x.reshape(x.shape[0], -1, 32) + 1), tmp_path, inputs(2, 6))
    assert compiled(inputs(1, 8)).shape == (1, 4, 32)
    with pytest.raises(stl.InputError, match="size"):
        compiled(inputs(1, 7))


REFUSED = {
    "nonzero.*torch.where": lambda x: x.nonzero(),
    "__bool__.*torch.where": lambda x: x if x.sum() > 0 else -x,
    "cond.*torch.where": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "numpy": lambda x: torch.from_numpy(x.numpy() + 1),
    "rand_like.*random": lambda x: x + torch.rand_like(x),
    "linalg_eigh.*no lowering": lambda x: torch.linalg.eigvalsh(x.mT @ x),
    "fft.*": lambda x: torch.fft.rfft(x).real,
    "_to_copy.*ops.quantize": lambda x: x.to(torch.float8_e4m3fn).float(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exported_is_named_with_its_line(message, tmp_path, capfd):
    with pytest.raises(stl.InputError, match=message) as raised:
        build(Function(REFUSED[message]), tmp_path)
    line = REFUSED[message].__code__.co_firstlineno
    assert f"{__file__}:{line} cannot be exported" in str(raised.value)
    assert len(str(raised.value)) < 600
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_what_a_target_cannot_compile_is_named_with_its_line(tmp_path):
    line = CODE["padding"].__code__.co_firstlineno
    with pytest.raises(stl.InputError, match=rf"aten\.pad at \S+:{line} cannot be compiled"):
        build(Function(CODE["padding"]), tmp_path, target="vulkan")


@pytest.mark.slow
def test_the_root_logger_is_left_as_it_was(tmp_path):
    script = (
        "import logging, sys, torch, sharktank_like as stl\n"
        "stl.build_module(torch.nn.Tanh(), (torch.ones(2, 3),), sys.argv[1], scheme='none')\n"
        "print(logging.root.handlers, logging.root.level)"
    )
    assert "[] 30" in apart("-c", script, tmp_path / "out")


def test_state_is_refused(tmp_path):
    module = nn.Linear(16, 2)
    module.register_buffer("calls", torch.zeros(1))
    module.register_forward_hook(lambda own, args, y: y + own.calls.add_(1))
    with pytest.raises(stl.InputError, match="changes calls"):
        build(module, tmp_path)


def test_a_dynamic_size_that_the_code_fixes_is_named(tmp_path):
    module, shapes = nn.Linear(16, 2), ({2: Dim("width")},)
    with pytest.raises(stl.InputError, match="fixed width, which dynamic_shapes frees"):
        build(module, tmp_path, dynamic_shapes=shapes)


@pytest.mark.slow
def test_names_stay_text_in_mlir(tmp_path):
    module = nn.Sequential()
    module.add_module('a" : i1 } // é\\', nn.Linear(16, 4))
    assert_close(build(module, tmp_path)(inputs(1, 3)), module(inputs(1, 3)))
