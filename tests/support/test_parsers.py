"""Whatever our parsers are given, they give a result or an InputError."""

import copy
import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.quantization.samples import read_samples
from sharktank_like.support import irpa, records
from sharktank_like.types.dataset import INDEX_ENTRY
from tests.helpers.common import FIXTURES

DATASET = FIXTURES / "format_1/every_record.irpa"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
KEYS = st.sampled_from(["text", "messages", "input_ids", "role", "content", "tools", "kind"])
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def mutated(record, data):
    """A copy in which one value, at any depth, is replaced or gone."""
    record = parent = copy.deepcopy(record)
    while True:
        key = data.draw(
            st.sampled_from(list(parent if isinstance(parent, dict) else range(len(parent))))
        )
        child = parent[key]
        if not (isinstance(child, dict | list) and child and data.draw(st.integers(0, 9))):
            break
        parent = child
    if data.draw(st.integers(0, 4)):
        parent[key] = data.draw(JSON)
    else:
        del parent[key]
    return record


def open_and_read(path):
    with suppress(stl.InputError):
        model = Model.of(stl.load(path))
        assert model.theta.tensor("blk.0.ffn_down.weight").dequantize().shape == (32, 264)


@SEEDED
@given(st.dictionaries(st.integers(0, 12_000), st.integers(0, 255), min_size=1, max_size=3))
def test_the_bytes_of_an_archive(folder, changes):
    content = bytearray(DATASET.read_bytes())
    for position, byte in changes.items():
        content[position] = byte
    (folder / "m.irpa").unlink(missing_ok=True)
    (folder / "m.irpa").write_bytes(content)
    open_and_read(folder / "m.irpa")


@SEEDED
@given(st.data())
def test_the_index_of_a_dataset(folder, data):
    entries = irpa.read(DATASET)
    index = mutated(json.loads(entries[INDEX_ENTRY].read().tobytes()), data)
    entries[INDEX_ENTRY] = irpa.Entry.of_text(INDEX_ENTRY, json.dumps(index))
    irpa.write(folder / "m.irpa", list(entries.values()), "Writing")
    open_and_read(folder / "m.irpa")


@SEEDED
@given(st.data())
def test_a_manifest(folder, data):
    shutil.copy(FIXTURES / "format_1/gpu/manifest.json", folder)
    record = mutated(json.loads((folder / "manifest.json").read_text()), data)
    (folder / "manifest.json").write_text(json.dumps(record))
    with suppress(stl.InputError):
        assert Bundle(folder).rebuild_command().startswith("sharktank-like build")


@settings(SEEDED, max_examples=100)
@given(st.lists(JSON, max_size=3), st.text(max_size=2))
def test_a_calibration_file(folder, llama, values, junk):
    path = folder / "samples.jsonl"
    path.write_text("\n".join(map(json.dumps, values)) + junk, encoding="utf-8")
    with suppress(stl.InputError):
        samples = read_samples(Model.of(stl.load(llama)), QuantizeOptions("gptq", calibration=path))
        assert all(0 <= token < 301 for sample in samples for token in sample)


def test_an_error_in_a_union_names_the_member_that_was_meant():
    config = stl.load(DATASET).properties["config"]
    config["blocks"][1]["feed_forward"]["chosen_count"] = "two"
    with pytest.raises(stl.InputError, match=r"feed_forward\.chosen_count should be int"):
        records.from_json(Decoder, config, "config")
