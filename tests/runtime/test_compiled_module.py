"""Calling the bundle of a torch module."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sharktank_like as stl
from tests.helpers.common import apart
from tests.helpers.modules import assert_close, encoder, encoder_inputs

IDS, KWARGS = encoder_inputs(2, 5)
PADDING = KWARGS["padding"]


@pytest.fixture(scope="module")
def module(module_bundle):
    return stl.CompiledModule(module_bundle)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (8, 64)])
def test_it_returns_what_the_module_does_at_any_size(module, shape):
    ids, kwargs = encoder_inputs(*shape)
    assert_close(module(ids, **kwargs), encoder()(ids, **kwargs))


def test_arguments_as_users_have_them(module):
    expected = module(IDS, **KWARGS)["hidden"]
    assert torch.equal(module(padding=PADDING, ids=IDS.int())["hidden"], expected)
    assert torch.equal(module(IDS.t().contiguous().t(), padding=PADDING)["hidden"], expected)
    for ids in (IDS.numpy(), IDS.tolist(), IDS.numpy().astype(">i4")):
        got = module(ids, padding=PADDING.numpy())["hidden"]
        assert isinstance(got, np.ndarray)
        assert np.array_equal(got, expected)


def test_threads_get_their_own_results(module):
    def call(length):
        ids, kwargs = encoder_inputs(2, length)
        return module(ids, **kwargs)

    with ThreadPoolExecutor(4) as pool:
        for length, got in enumerate(pool.map(call, range(1, 20)), 1):
            assert_close(got, call(length), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": IDS.float()}, "ids should be a tensor of int64, not of float32"),
        ({"ids": IDS[0]}, r"ids has the shape \[5\], and the module takes \[batch, length\]"),
        ({"ids": IDS[:, :0]}, "length should be from 1 to 64"),
        ({"ids": IDS.repeat(1, 13)}, "length should be from 1 to 64"),
        ({"ids": IDS[:1]}, "but batch is 1 in ids"),
        ({"ids": IDS * 0 + 100}, "ids holds 100, and indexes a table of 100 rows"),
        ({"ids": IDS * 0 - 1}, "ids holds -1"),
        ({"ids": "text"}, "ids should be a tensor"),
        ({"padding": None}, "padding should be a tensor"),
        ({"gain": 3.0}, "gain was fixed to 2.0 at export"),
        ({"mask": PADDING}, "unexpected argument 'mask'"),
    ],
)
def test_a_wrong_call_is_refused(module, changes, message):
    with pytest.raises(stl.InputError, match=message):
        module(**{"ids": IDS, **KWARGS} | changes)


def test_a_missing_argument_is_named(module):
    with pytest.raises(stl.InputError, match="the argument padding is missing"):
        module(IDS)


def test_each_kind_of_bundle_names_its_class(module_bundle, float_bundle):
    with pytest.raises(stl.InputError, match="CompiledModule"):
        stl.LLM(module_bundle)
    with pytest.raises(stl.InputError, match="LLM"):
        stl.CompiledModule(float_bundle)


def test_running_needs_no_torch(module_bundle):
    script = (
        "import sys, sharktank_like as stl\n"
        "print(stl.CompiledModule(sys.argv[1])([[3, 4]], padding=[[False] * 2])['more'][1])\n"
        "stl.validate_bundle(sys.argv[1], self_check=True)\n"
        "stl.inspect(sys.argv[1]), stl.benchmark(sys.argv[1], repeats=1)\n"
        "print('torch' in sys.modules)"
    )
    assert apart("-c", script, module_bundle).splitlines() == ["[array([7]), None]", "False"]
