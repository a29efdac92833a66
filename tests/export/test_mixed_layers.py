"""Layers written against Theta that use torch's own functions, or a layout with no kernel."""

from dataclasses import dataclass, replace

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.folder import Bundle
from sharktank_like.models.decoder import Model
from sharktank_like.models.layers import Attention, FeedForward
from sharktank_like.support import irpa
from sharktank_like.types.layouts import WHOLE, Layout, PlaneSpec
from tests.helpers.common import FP8, apart, error, random_tokens, slow_but, with_leaves
from tests.helpers.families import random_theta
from tests.helpers.modules import assert_close

TOKENS = random_tokens(37)


@dataclass(frozen=True)
class Ternary(Layout, kind="test_ternary"):
    def planes(self):
        return {"codes": PlaneSpec((1, 1)), "size": PlaneSpec((1, WHOLE))}

    def dequantize(self, planes):
        return planes["codes"] * planes["size"]


def ternary(weight):
    size = weight.float().abs().mean(1, keepdim=True)
    planes = {"codes": (weight / size).round().clamp(-1, 1).char(), "size": size}
    return stl.PlanarQuantizedTensor(weight.shape, Ternary(), planes)


@dataclass(frozen=True)
class Capped(FeedForward):
    cap: float = 0.5

    def __call__(self, x, theta, step):
        return torch.tanh(super().__call__(x + x.roll(1, -1), theta, step) / self.cap) * self.cap


def mixed(x, theta, step):
    up = step.tap("up", ops.linear(x + x, theta.tensor("up"), None, theta.tensor("q")))
    hidden = step.tap("hidden", up[..., :32] * up[..., 32:].softmax(-1))
    return ops.linear(hidden, theta.tensor("down")) * theta.tensor("gain").dequantize()


def mixed_theta():
    torch.manual_seed(0)
    fp8 = stl.DynamicScaledQuantizer(dtype=FP8)
    up, down = fp8.quantize(torch.randn(64, 32) / 6), ternary(torch.randn(512, 32))
    return stl.Theta({"up": up, "q": fp8, "down": down, "gain": torch.randn(512)})


@pytest.mark.parametrize("target", slow_but(["cpu"], ["cpu", "h100", "mi300x", "vulkan"]))
def test_a_layer_mixes_our_ops_with_torch(target, tmp_path, caplog):
    x = torch.randn(2, 9, 32)
    report = stl.validate_layer(mixed, mixed_theta(), x, target=target, output=tmp_path)
    assert report.passed
    assert {"up", "hidden", "result"} <= {check.result for check in report.checks}
    assert "lowered from its torch definition, and slow: down" in caplog.text
    stored = sum(entry.size for entry in irpa.read(tmp_path / "layer.irpa").values())
    assert stored < 512 * 32 * 2  # the codes are still bytes


@pytest.mark.slow
def test_torch_code_around_paged_attention():
    class Gated(Attention):
        def __call__(self, x, theta, step):
            return super().__call__(x[..., :32] * 2, theta, step) * x.sigmoid()

    layer = Gated(head_count=4, kv_head_count=2, head_dim=8)
    assert stl.validate_layer(layer, random_theta(layer.nodes(32)), torch.randn(2, 19, 32)).passed


def test_a_mistake_in_a_layer_is_shown_with_its_line():
    def layer(x, theta, step):
        return x.no_such_method()

    line = layer.__code__.co_firstlineno + 1
    with pytest.raises(stl.InputError, match=f"test_mixed_layers.py:{line}.*no_such_method"):
        stl.validate_layer(layer, stl.Theta({}), torch.ones(1, 4))


@pytest.mark.slow
def test_a_torch_module_may_hold_a_theta(tmp_path):
    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.theta, self.head = mixed_theta(), torch.nn.Linear(512, 3)

        def forward(self, x):
            return self.head(mixed(x, self.theta, stl.models.step.Step()))

    model, shapes = Whole(), ({0: torch.export.Dim("rows")},)
    stl.build_module(
        model, (torch.randn(4, 32),), tmp_path / "out", dynamic_shapes=shapes, scheme="none"
    )
    x = torch.randn(7, 32)
    assert_close(stl.CompiledModule(tmp_path / "out")(x), model(x))
    assert stl.validate_bundle(tmp_path / "out", model=model).passed


def with_capped_layers(source):
    model = Model.of(stl.load(source))
    blocks = [replace(b, feed_forward=Capped(**vars(b.feed_forward))) for b in model.decoder.blocks]
    return replace(model, decoder=replace(model.decoder, blocks=tuple(blocks))).to_dataset()


@pytest.mark.parametrize("size", slow_but([1], [1, 2]))
def test_a_decoder_with_a_users_layer(size, llama, tmp_path):
    dataset = with_capped_layers(llama)
    options = {"scheme": "none", "kv_cache_dtype": "float32", "tensor_parallelism_size": size}
    stl.build(dataset, tmp_path / "out", **options)
    expected = stl.LLM(dataset).logits(TOKENS)
    assert error(stl.LLM(tmp_path / "out").logits(TOKENS), expected) < 1e-4
    assert error(stl.LLM(llama).logits(TOKENS), expected) > 0.1


def test_a_users_layer_is_saved_by_name_and_never_imported(llama, tmp_path):
    with_capped_layers(llama).save(tmp_path / "d.irpa")
    block = Model.of(stl.load(tmp_path / "d.irpa")).decoder.blocks[0]
    assert block.feed_forward == Capped(100)
    script = (
        "import sys, sharktank_like as stl\n"
        "try: stl.LLM(sys.argv[1])\nexcept stl.InputError as error: print(error)"
    )
    assert "is a 'Capped'; import the module" in apart("-c", script, tmp_path / "d.irpa")


@pytest.mark.slow
def test_a_decoder_with_a_users_layout_stays_packed(llama, tmp_path, caplog):
    dataset, names = stl.load(llama), ["token_embd.weight", "blk.1.ffn_up.weight"]
    leaves = {name: ternary(dataset.root_theta.tensor(name).dequantize()) for name in names}
    dataset = with_leaves(dataset, leaves)
    stl.build(dataset, tmp_path / "out", scheme="none", kv_cache_dtype="float32")
    assert "lowered from its torch definition" in caplog.text
    assert error(stl.LLM(tmp_path / "out").logits(TOKENS), stl.LLM(dataset).logits(TOKENS)) < 1e-4
    (device,) = Bundle(tmp_path / "out").manifest.devices
    assert sum(each.dtype == "int8" for each in device.parameters.values()) == 2
