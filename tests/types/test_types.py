import json
import subprocess

import iree.runtime as rt
import numpy as np
import pytest
import torch

import sharktank_like as stl
from sharktank_like.runtime.devices import runtime_tool
from sharktank_like.support import irpa
from sharktank_like.types.dataset import INDEX_ENTRY
from sharktank_like.types.layouts import ScaledLayout
from sharktank_like.types.planes import Plane, raw_bytes
from tests.helpers.common import FP8, error


@pytest.fixture
def dataset():
    torch.manual_seed(0)
    node = {
        "weight": stl.DynamicScaledQuantizer(dtype=FP8).quantize(torch.randn(5, 7)),
        "bias": torch.randn(5).bfloat16(),
        "q_input": stl.StaticScaledQuantizer(scale=0.25, dtype=FP8),
    }
    leaves = {
        "a": node,
        "b.q_input": stl.DynamicScaledQuantizer(dtype=torch.int8, per="tensor", amax_bound=12.5),
        "b.scalar": torch.tensor(3.0).to(FP8),
        "b.empty": torch.zeros(0, 3),
        "b.strided": torch.randn(4, 6).T,
    }
    return stl.Dataset({"note": "déjà vu", "sizes": [1, 2]}, stl.Theta(leaves))


def test_nested_and_dotted_names_make_the_same_tree():
    x = torch.ones(2)
    for theta in (stl.Theta({"blk": {0: {"w": x}}}), stl.Theta({"blk.0.w": x})):
        assert theta.keys == ["blk"]
        assert list(theta.flatten()) == ["blk.0.w"]
        assert list(theta("blk", 0).flatten()) == ["w"]
        assert theta("blk.0").tensor("w").name == "blk.0.w"
        assert theta.tensor("blk", 0, "w").dequantize().equal(x)
        assert theta.optional_tensor("blk", 1, "w") is None


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda theta: theta("a").tensor("nope"), "a.nope is missing"),
        (lambda theta: theta.tensor("a"), "a is a subtree"),
        (lambda theta: theta("a.bias"), "a.bias is a leaf"),
        (lambda _: stl.Theta({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}), "given twice"),
        (lambda _: stl.Theta({"a": torch.ones(1), "a.b": torch.ones(1)}), "already a leaf"),
        (lambda _: stl.Theta({"a": 3}), "a is a int"),
        (lambda _: stl.DynamicScaledQuantizer(dtype=torch.float16), "one of float8_e4m3fn"),
        (lambda _: stl.StaticScaledQuantizer(scale=0, dtype=FP8), "positive and finite"),
    ],
)
def test_misuse_is_named(dataset, misuse, message):
    with pytest.raises(stl.InputError, match=message):
        misuse(dataset.root_theta)


def test_transform_replaces_drops_and_adds():
    theta = stl.Theta({"a": torch.ones(1), "b": torch.ones(1), "c": torch.ones(1)})

    def change(leaf):
        return {"a": leaf.dequantize() * 2, "b": None, "c": [leaf, leaf.named("d.e")]}[leaf.name]

    values = {
        name: leaf.dequantize().item() for name, leaf in theta.transform(change).flatten().items()
    }
    assert values == {"a": 2, "c": 1, "d.e": 1}
    assert theta.keys == ["a", "b", "c"]


def test_the_tree_is_live():
    theta = stl.Theta({"a.w": torch.ones(1)})
    theta("a").tree["b"] = torch.zeros(1)
    assert list(theta.flatten()) == ["a.w", "a.b"]


def test_printing_folds_blocks_that_are_alike():
    theta = stl.Theta({f"blk.{i}.ffn.weight": torch.ones(3 if i == 2 else 2, 4) for i in range(12)})
    assert [line.split() for line in str(theta).splitlines()] == [
        ["blk"],
        ["0-1,3-11", "(11", "alike)"],
        ["ffn.weight", "float32[2,", "4]", "32", "B"],
        ["2"],
        ["ffn.weight", "float32[3,", "4]", "48", "B"],
    ]


def test_a_short_last_block_keeps_its_own_scale():
    planes = {"codes": torch.ones(192, 4).to(FP8), "scale": torch.tensor([[2.0], [3.0]])}
    tensor = stl.PlanarQuantizedTensor((192, 4), ScaledLayout((128, 128)), planes)
    assert tensor.dequantize()[:, 0].tolist() == [2] * 128 + [3] * 64
    assert tensor.decode_rows(torch.tensor([128, 127]))[:, 0].tolist() == [3, 2]
    with pytest.raises(stl.InputError, match=r"scale has the shape \[2, 1\], not \[3, 1\]"):
        stl.PlanarQuantizedTensor((192, 4), ScaledLayout((64, 128)), planes)


def test_a_row_of_zeros_has_a_finite_scale():
    weight = stl.DynamicScaledQuantizer(dtype=FP8).quantize(torch.tensor([[0.0, 0], [1, -2]]))
    assert weight.planes["scale"].load().isfinite().all()
    assert weight.dequantize().tolist() == [[0, 0], [1, -2]]


def test_small_f16_values_use_the_whole_range():
    x = torch.linspace(-1e-3, 1e-3, 64).half()[None]
    rounded = stl.DynamicScaledQuantizer(dtype=FP8).quantize(x)
    assert rounded.planes["codes"].load().float().max() == 448
    assert error(rounded.dequantize(), x) < 0.04


def test_a_bound_on_amax_saturates_the_outlier():
    quantizer = stl.DynamicScaledQuantizer(dtype=FP8, amax_bound=448)
    assert stl.ops.quantize(torch.tensor([[1e6, 0.25]]), quantizer).tolist() == [[448, 0.25]]


def test_round_trip(dataset, tmp_path):
    dataset.save(tmp_path / "d.irpa")
    loaded = stl.load(tmp_path / "d.irpa")
    assert loaded.properties == dataset.properties
    assert loaded.fingerprint() == dataset.fingerprint()
    for name, leaf in dataset.root_theta.flatten().items():
        other = loaded.root_theta.tensor(name)
        assert repr(other) == repr(leaf)
        for key, plane in leaf.planes.items():
            assert np.array_equal(raw_bytes(plane.load()), raw_bytes(other.planes[key].load()))


def test_a_dataset_can_be_saved_over_its_own_file(dataset, tmp_path):
    dataset.save(tmp_path / "d.irpa")
    stl.load(tmp_path / "d.irpa").save(tmp_path / "d.irpa")
    assert stl.load(tmp_path / "d.irpa").fingerprint() == dataset.fingerprint()


def test_irees_tools_and_ours_read_each_others_archives(dataset, tmp_path):
    ours, theirs = tmp_path / "ours.irpa", tmp_path / "theirs.irpa"
    dataset.save(ours)
    dump = [runtime_tool("iree-dump-parameters"), f"--parameters={ours}"]
    assert (
        "a.weight.codes" in subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    )
    index = rt.ParameterIndex()
    index.load(str(ours))
    strided = rt.parameter_index_entry_as_numpy_ndarray(dict(index.items())["b.strided"])
    assert np.array_equal(strided, dataset.root_theta.tensor("b.strided").dequantize())
    index.create_archive_file(str(theirs))
    assert stl.load(theirs).fingerprint() == dataset.fingerprint()


def test_a_newer_format_is_refused(tmp_path):
    index = np.frombuffer(json.dumps({"format_version": 99}).encode(), np.uint8)
    irpa.write(tmp_path / "d.irpa", [irpa.Entry(INDEX_ENTRY, len(index), index.view)], "")
    with pytest.raises(stl.InputError, match="format version 99"):
        stl.load(tmp_path / "d.irpa")


def test_a_truncated_archive_names_the_tensor(tmp_path):
    path = tmp_path / "d.irpa"
    stl.Dataset({}, stl.Theta({"first": torch.ones(4096), "last": torch.ones(4096)})).save(path)
    path.write_bytes(path.read_bytes()[:-8192])
    with pytest.raises(stl.InputError, match=r"truncated.*last"):
        stl.load(path)


def test_a_failed_save_leaves_the_earlier_file(dataset, tmp_path):
    dataset.save(tmp_path / "d.irpa")
    broken = stl.PrimitiveTensor(Plane.of(torch.tensor([torch.nan])).guard("w"))
    with pytest.raises(stl.InputError, match="NaN"):
        stl.Dataset({}, stl.Theta({"w": broken})).save(tmp_path / "d.irpa")
    assert [path.name for path in tmp_path.iterdir()] == ["d.irpa"]
    assert stl.load(tmp_path / "d.irpa").fingerprint() == dataset.fingerprint()
