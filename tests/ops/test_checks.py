"""An op refuses a wrong call in eager and at export, and exports only what kernels can do."""

import pytest
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.export.targets import resolve_target
from sharktank_like.ops.emit.tracing import Library, Trace
from sharktank_like.ops.paging import Batch, LayerCache, PageGeometry
from tests.helpers.common import FP8

GEOMETRY = PageGeometry(1, 2, 4, 16)
DYNAMIC = stl.DynamicScaledQuantizer(dtype=FP8)
TWO_SCALES = stl.StaticScaledQuantizer(scale=torch.ones(2), dtype=FP8)


def eager(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


@pytest.fixture
def traced():
    trace = Trace(Library(resolve_target("vulkan")))

    def symbol(*shape, dtype=torch.float32):
        return trace.new([trace.index(32) if size == "L" else size for size in shape], dtype)

    return symbol


def w(*shape, dtype=torch.float32):
    return stl.PrimitiveTensor(torch.ones(shape, dtype=dtype), name="w")


def ints(t, *shape):
    return t(*shape, dtype=torch.int64)


def batch(t, rows=1):
    return Batch(ints(t, rows), ints(t, rows), ints(t, rows, 1))


def cache(t, layer=0, elements=GEOMETRY.page_elements, quantizers=()):
    return LayerCache(t(2, elements), GEOMETRY, layer, quantizers)


def attend(t, *, width=8, **options):
    return ops.paged_attention(t(1, 3, width), cache(t), batch(t), 1.0, **options)


WRONG = {
    r"add: y is \[3, 8\], which does not fit \[4, 8\]": lambda t: ops.add(t(4, 8), t(3, 8)),
    "add: y should be a tensor, not int": lambda t: ops.add(t(4, 8), 1),
    "add: x should be a tensor, not list": lambda t: ops.add([1], t(1)),
    "maximum: y is": lambda t: ops.maximum(t(8), t(7)),
    "convert: dtype is a torch dtype": lambda t: ops.convert(t(8), "float16"),
    "concatenate: .* cannot be joined": lambda t: ops.concatenate(t(2, 8), [t(3, 8)]),
    "scale_channels: factors is": lambda t: ops.scale_channels(t(2, 8), w(7)),
    "norm: x's 8 channels are not groups of 3": lambda t: ops.norm(t(8), w(3), None, 1e-5),
    "norm: bias is": lambda t: ops.norm(t(8), w(8), w(4), 1e-5),
    "norm: epsilon is -1": lambda t: ops.norm(t(8), w(8), None, -1),
    "activate: activation is one of": lambda t: ops.activate(t(8), None, "tanh"),
    "last_token: start_positions is": lambda t: ops.last_token(t(2, 3, 8), batch(t, 3)),
    "top_k: k should be a whole number": lambda t: ops.top_k(t(8), -1),
    "embedding: table is": lambda t: ops.embedding(ints(t, 3), w(8), torch.float32),
    "amax: batch is tuple": lambda t: ops.amax(t(1, 3, 8), ()),
    "token_amax: x should be a tensor": lambda t: ops.token_amax(None),
    "quantize: .* is not a quantizer": lambda t: ops.quantize(t(8), FP8),
    "quantize: amax is": lambda t: ops.quantize(t(4, 8), DYNAMIC, t(3, 1)),
    "fused_linear: x has 8 channels": lambda t: ops.linear(t(8), w(4, 9)),
    "fused_linear: a weight should be a Theta's": lambda t: ops.linear(t(8), torch.ones(4, 8)),
    "fused_linear: a bias is": lambda t: ops.linear(t(8), w(4, 8), w(5)),
    "fused_linear: 0 biases for 1": lambda t: ops.fused_linear(t(8), [w(4, 8)], []),
    "route: weighting is one of": lambda t: ops.route(t(8), 2, "softmax"),
    "spread: weights is": lambda t: ops.spread(t(4, 8), 2, t(4, 3)),
    "mix: x is": lambda t: ops.mix(t(8)),
    "expert_linear: experts is": lambda t: ops.expert_linear(t(2, 8), ints(t, 3), [w(4, 4, 8)]),
    "positions: the input is": lambda t: ops.positions(ints(t, 3), batch(t)),
    "rotary: 3 frequencies": lambda t: ops.rotary(t(1, 3, 8), batch(t), [1, 1, 1], 4),
    "cache_write: k is": lambda t: ops.cache_write(t(1, 3, 8), t(1, 2, 8), cache(t), batch(t)),
    "has no layer 1": lambda t: ops.cache_write(t(1, 3, 8), t(1, 3, 8), cache(t, 1), batch(t)),
    "a page has 256": lambda t: ops.paged_attention(t(1, 3, 8), cache(t, 0, 128), batch(t), 1),
    "paged_attention: q is": lambda t: attend(t, width=12),
    "paged_attention: window should be": lambda t: attend(t, window=0),
    "paged_attention: slopes is": lambda t: attend(t, slopes=[1, 1, 1]),
}

EAGER_ONLY = {  # the call, and the shape of its result
    "add.* do not broadcast": (lambda t: ops.add(t(1, 4, 64), t(1, 1, 64)), (1, 4, 64)),
    "activate.* do not broadcast": (lambda t: ops.activate(t(1, 8), t(4, 8), "relu"), (4, 8)),
    "x is torch.int64": (lambda t: ops.add(ints(t, 8), ints(t, 8)), (8,)),
    "y is torch.float16": (lambda t: ops.maximum(t(8), t(8, dtype=torch.float16)), (8,)),
    "y is a plain torch tensor": (lambda t: ops.add(t(8), torch.ones(8)), (8,)),
    "dtype is torch.float8": (lambda t: ops.convert(t(8), FP8), (8,)),
    r"the shape \[0, 8\]": (lambda t: ops.token_amax(t(0, 8)), (0, 1)),
    "k is 9": (lambda t: ops.top_k(t(8), 9)[0], (8,)),
    "one static scale": (lambda t: ops.linear(t(8), w(4, 8), None, TWO_SCALES), (4,)),
    "not stored alike": (
        lambda t: ops.fused_linear(t(8), [w(4, 8), w(3, 8, dtype=torch.float16)], [None] * 2)[1],
        (3,),
    ),
    "start_positions.* do not broadcast": (
        lambda t: ops.rotary(t(2, 3, 8), batch(t), [1], 4),
        (2, 3, 8),
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_wrong_call_is_refused_in_eager_and_at_export(message, traced):
    for make in (eager, traced):
        with pytest.raises(stl.InputError, match=message):
            WRONG[message](make)


@pytest.mark.parametrize("message", EAGER_ONLY)
def test_what_no_kernel_can_do_runs_eager_and_is_not_exported(message, traced):
    call, shape = EAGER_ONLY[message]
    assert call(eager).shape == shape
    with pytest.raises(stl.InputError, match=message) as caught:
        call(traced)
    assert "cannot be exported" in str(caught.value)


def test_a_size_that_each_call_chooses_matches_no_fixed_one(traced):
    assert ops.add(traced(1, "L", 8), traced(1, "L", 8)).width == 8
    with pytest.raises(stl.InputError, match="cannot be exported"):
        ops.add(traced(1, "L", 8), traced(1, 1, 8))
    with pytest.raises(stl.InputError, match="does not fit"):
        ops.add(traced(1, "L", 8), traced(1, 32, 8))


def test_the_check_does_not_use_up_an_iterator():
    assert ops.concatenate(eager(2), (eager(3) for _ in range(2))).shape == (8,)
