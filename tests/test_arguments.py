"""Any path works, and any bad argument is an InputError."""

import math
import os
import shutil
from dataclasses import fields

import numpy as np
import pytest
import torch

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.building.quality import QualityOptions
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.models.layers import Attention, FeedForward
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.settings import GenerateOptions
from sharktank_like.support.reporting import logger
from tests.helpers.common import FP8, reference_model, slow_but

NEVER_RIGHT = [math.nan, object(), [None], [[1], 2], np.array([1.5, 2]), 1j]
ODD_NAMES = ["me@corp.com/a=b,c d'\"$x#?[é]\n%s", os.fsdecode(b"caf\xe9"), "-o", "x" * 255]


@pytest.fixture(scope="module")
def dataset(one_block):
    return stl.load(one_block)


def keywords(*records):
    return [field.name for record in records for field in fields(record)]


def assert_refuses_junk(call):
    for value in NEVER_RIGHT:
        with pytest.raises(stl.InputError):
            call(value)


@pytest.mark.parametrize("name", keywords(GenerateOptions, Sampling))
def test_options_of_generate(dataset, name):
    llm = stl.LLM(dataset)
    assert_refuses_junk(lambda value: llm.generate("It", **{"temperature": 1, name: value}))
    assert_refuses_junk(lambda value: llm.stream("It", **{"temperature": 1, name: value}))


@pytest.mark.parametrize(
    "name",
    [
        *keywords(QuantizeOptions, QualityOptions, ExportOptions),
        "device",
        "threads",
        "compiler_flags",
    ],
)
def test_options_of_build(dataset, name, tmp_path):
    assert_refuses_junk(lambda value: stl.build(dataset, tmp_path / "out", **{name: value}))
    assert not any(tmp_path.iterdir())


def test_everything_else(dataset):
    llm, x, theta = stl.LLM(dataset), torch.ones(2, 2), stl.Theta({})
    weight = stl.DynamicScaledQuantizer(dtype=FP8).quantize(x)
    for call in (
        *(llm.generate, llm.stream, llm.logits, lambda v: llm.generate(["It", v])),
        *(stl.LLM, stl.load, stl.quantize, stl.Dataset.load, dataset.save, dataset.transform),
        *(stl.Theta, stl.PrimitiveTensor, FeedForward, lambda v: Attention(2, 1, v)),
        lambda v: stl.load("weights.pt", config=v),
        lambda v: stl.LLM(dataset, activation_dtype=v),
        lambda v: stl.LLM(dataset, kv_cache_dtype=v),
        lambda v: stl.build(dataset, v),
        lambda v: stl.Dataset(v, theta),
        lambda v: dataset.root_theta.transform(lambda leaf: v),
        lambda v: stl.DynamicScaledQuantizer(dtype=v),
        lambda v: stl.DynamicScaledQuantizer(dtype=FP8, amax_bound=v),
        lambda v: stl.StaticScaledQuantizer(dtype=FP8, scale=[v, "1"]),
        lambda v: stl.PlanarQuantizedTensor(v, weight.layout, weight.planes),
        lambda v: stl.PlanarQuantizedTensor(x.shape, v, weight.planes),
        lambda v: stl.validate_layer(v, theta, x),
        lambda v: stl.validate_layer(FeedForward(2), theta, v),
    ):
        assert_refuses_junk(call)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 5}, "'max_tokens'; did you mean 'max_new_tokens'"),
        ({"max_new_tokens": 2.5}, "max_new_tokens should be a whole number, not 2.5"),
        ({"ignore_eos": "no"}, "ignore_eos should be True or False"),
        ({"temperature": "1"}, "temperature should be a number"),
    ],
)
def test_a_wrong_type_is_named_and_is_still_a_type_error(dataset, options, message):
    with pytest.raises(stl.InputError, match=message) as caught:
        stl.LLM(dataset).generate("It", **options)
    assert isinstance(caught.value, TypeError)


def test_numbers_of_numpy_and_no_limit_are_fine(dataset):
    llm = stl.LLM(dataset)
    theirs = {"max_new_tokens": np.int64(3), "temperature": np.float32(0.5), "seed": np.uint8(1)}
    ours = {"max_new_tokens": 3, "temperature": 0.5, "seed": 1}
    assert llm.generate(np.array([5, 6]), **theirs) == llm.generate([5, 6], **ours)
    assert len(llm.generate([5] * 158, max_new_tokens=math.inf, ignore_eos=1)) == 3


@pytest.mark.parametrize("path", ["", "a\0b", "x" * 256, "\ud800"])
def test_what_cannot_be_a_path(dataset, path):
    for call in (stl.load, dataset.save, lambda path: stl.build(dataset, path)):
        with pytest.raises(stl.InputError, match=r"is not a path|cannot be used"):
            call(path)


def test_sizes_past_the_limits(dataset, tmp_path):
    for name in ("bs_decode", "block_seq_stride"):
        with pytest.raises(stl.InputError, match="the limit is"):
            stl.build(dataset, tmp_path, **{name: 10**9})


@pytest.mark.parametrize("name", slow_but(ODD_NAMES[:1], ODD_NAMES), ids=ascii)
def test_any_path_works(one_block, name, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "propagate", False)  # pytest's workers cannot send such a log
    scratch = tmp_path / "tmp" / name
    scratch.mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    source = shutil.copytree(one_block, tmp_path / "in" / name)
    write_gguf(one_block, tmp_path / "m.gguf")
    shutil.move(tmp_path / "m.gguf", source)
    torch.save(reference_model(one_block).state_dict(), tmp_path / "m.pt")
    shutil.move(tmp_path / "m.pt", source)
    assert stl.load(source / "m.gguf").nbytes < stl.load(source / "m.pt").nbytes * 2
    for output, flag in ((f"c/{name}", "--format=compressed-tensors"), (f"d/{name}", "--json")):
        outcome = command("quantize", source, "-o", output, flag)
        assert outcome.status == 0, outcome.err
    built = command("build", f"d/{name}", f"--output={name}", "--skip-decode")
    assert built.status == 0, built.err
    assert command("validate", "--self-check", "--", name).status == 0
    assert command("inspect", "--", name).status == 0


def test_a_tilde_is_the_home_folder(one_block, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert command("quantize", one_block, "--output=~/m.irpa").status == 0
    assert command("export", "~/m.irpa", "--output=~/b", "--output-config=~/c.json").status == 0
    assert command("inspect", "~/b").status == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
    assert {path.name for path in (tmp_path / "home").iterdir()} == {"m.irpa", "b", "c.json"}
