import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.support import irpa
from sharktank_like.types.planes import Plane
from tests.helpers.common import FIXTURES, error, random_tokens

DATASET = FIXTURES / "sharktank/sharktank_dataset.irpa"
LLAMA = FIXTURES / "sharktank_gguf/llama.irpa"
PROPERTIES, RECORDS = "__AMD_SHARK_DATASET__", "__AMD_SHARK_INFERENCE_TENSORS__"


def edited(source, path, properties=None, leaves=None):
    """Each function changes the parsed index. A leaf is a record with tensors in its `planes`."""
    entries = irpa.read(source)
    index = {key: json.loads(entries.pop(key).read().tobytes()) for key in (PROPERTIES, RECORDS)}
    if properties:
        properties(index[PROPERTIES], index[RECORDS])
    for name, (record, planes) in (leaves or {}).items():
        index[RECORDS][name] = record | {"raw_tensors": {key: f"{name}:{key}" for key in planes}}
        entries |= {f"{name}:{k}": Plane.of(p).to_entry(f"{name}:{k}") for k, p in planes.items()}
    for key, value in index.items():
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        entries[key] = irpa.Entry(key, len(text), text.view)
    irpa.write(path, list(entries.values()), "")
    return path


def planar(layout, shape, **metadata):
    record = {"type_name": "PlanarQuantizedTensor", "layout_type": layout, "shape": shape}
    return record | {"layout_metadata": metadata}


def static(scale):
    planes = {"scale": torch.tensor(1 / scale), "rscale": torch.tensor(scale)}
    return {"type_name": "StaticScaledQuantizer", "dtype": "float8_e4m3fn"}, planes


def test_tensors_and_quantizers_mean_what_they_do_in_sharktank():
    dataset = stl.load(DATASET)
    expected = dict(np.load(FIXTURES / "sharktank/sharktank_dataset_expected.npz"))
    probe, leaves = torch.from_numpy(expected.pop("probe_input")), dataset.root_theta.flatten()
    assert leaves.keys() == expected.keys()
    assert dataset.properties["nested"] == {"a": [1, 2.5, True]}
    for name, leaf in leaves.items():
        got = leaf.dequantize() if name.endswith("weight") else ops.quantize(probe, leaf)
        assert error(got, expected[name]) < 1e-6, name


def test_an_older_release_spells_its_index_otherwise(tmp_path):
    entries = [replace(e, name=e.name.replace("AMD_", "")) for e in irpa.read(DATASET).values()]
    irpa.write(tmp_path / "old.irpa", entries, "")
    assert stl.load(tmp_path / "old.irpa").fingerprint() == stl.load(DATASET).fingerprint()


def test_blocks_that_it_took_from_gguf_decode_as_gguf_does():
    theta = stl.load(FIXTURES / "sharktank_gguf/blocks.irpa").root_theta
    for name, expected in torch.load(FIXTURES / "sharktank_gguf/expected.pt").items():
        assert theta.tensor(name).dequantize().equal(expected)


def test_signed_codes_and_offsets(tmp_path):
    codes, factors = torch.tensor([[-8, 7, -1, 0]], dtype=torch.int8), torch.tensor([[[2.0]]])
    nibbles = torch.tensor([[[0x78, 0x0F]]], dtype=torch.uint8)
    leaves = {
        "i4": (planar("BlockScaledI4Layout", [1, 4], signed=True), {"d": factors, "qs": nibbles}),
        "i8": (
            planar("BlockScaledLayout", [1, 4]),
            {"d": factors, "qs": codes[None], "m": factors},
        ),
        "zero": (
            planar("TensorScaledLayout", [1, 4]),
            {"d": factors[0], "qs": codes, "m": factors[0].char()},
        ),
    }
    theta = stl.load(edited(DATASET, tmp_path / "m.irpa", leaves=leaves)).root_theta
    assert theta.tensor("i4").dequantize().equal(codes * 2.0)
    assert theta.tensor("i8").dequantize().equal(codes * 2.0 + 2)
    assert theta.tensor("zero").dequantize().equal((codes - 2) * 2.0)


def test_a_model_that_it_took_from_gguf_is_that_model():
    assert stl.load(LLAMA).fingerprint() == stl.load(LLAMA.with_suffix(".gguf")).fingerprint()


def test_its_own_models_keep_rotary_channels_apart(tmp_path):
    def as_its_own(properties, _):
        del properties["schema"], properties["llama.rope.freq_base"]

    norm = {"output_norm.weight": ({"type_name": "PrimitiveTensor"}, {"": torch.ones(1, 64)})}
    dataset = stl.load(edited(LLAMA, tmp_path / "m.irpa", as_its_own, norm))
    stored = Plane.from_entry(irpa.read(LLAMA)["blk.0.attn_q.bias"]).load()
    assert dataset.root_theta.tensor("blk.0.attn_q.bias").as_torch().equal(stored)
    assert dataset.properties["config"]["blocks"][0]["attention"]["rotary"]["base"] == 500000


def test_a_model_that_it_took_from_a_hugging_face_folder(llama, tmp_path):
    def replace_all(properties, records):
        properties["hparams"] = json.loads((llama / "config.json").read_text())
        records.clear()

    state, tokens = safetensors.torch.load_file(llama / "model.safetensors"), random_tokens(8)
    leaves = {name: ({"type_name": "PrimitiveTensor"}, {"": t}) for name, t in state.items()}
    path = edited(DATASET, tmp_path / "m.irpa", replace_all, leaves)
    assert stl.LLM(path).logits(tokens).equal(stl.LLM(llama).logits(tokens))


def test_a_models_quantizers_go_where_ours_are(tmp_path, caplog):
    leaves = {
        "blk.0.ffn_up.qdq_input": static(0.5),
        "blk.0.kv_cache.quantizer": static(0.25),
        "blk.0.attn_q.q_output": static(2.0),
    }
    block = stl.load(edited(LLAMA, tmp_path / "m.irpa", leaves=leaves)).root_theta("blk", 0)
    names = ("ffn_up.q_input", "attn_k.q_cache", "attn_v.q_cache")
    assert [block.tensor(name).scale for name in names] == [0.5, 0.25, 0.25]
    assert "1 quantizers are not used, such as blk.0.attn_q.q_output" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (planar("BlockScaledFp4Layout", [2]), "odd is a BlockScaledFp4Layout"),
        ({"type_name": "SplitPrimitiveTensor"}, "odd is a SplitPrimitiveTensor"),
        (planar("BlockScaledLayout", [2]), "odd has a damaged record"),
    ],
)
def test_what_cannot_be_read_is_named(record, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited(DATASET, tmp_path / "m.irpa", leaves={"odd": (record, {})}))
