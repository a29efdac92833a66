"""Hostile and damaged files get a clear error or a right result, and nothing else."""

import json
import os
import random
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.models.decoder import Model
from sharktank_like.support import irpa
from sharktank_like.types.planes import raw_bytes
from tests.helpers.common import FP8, edited_copy, write_llama
from tests.helpers.layouts import LAYOUTS, random_tensor

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 100))
ODD_VALUES = [None, -1, 0, 3, 2**24, 2**40, 1e308, "", "x", [], [[]], {}, {"a": 1}, True]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By format: a source, and the file of it that gets damaged."""
    root = tmp_path_factory.mktemp("formats")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 32}
    folder = write_llama(root / "safetensors", tokenizer=True, num_hidden_layers=1, **sizes)
    write_gguf(folder, root / "m.gguf", "Q8_0")
    stl.quantize(folder, "int4", override={"attn_q": "fp8"}).save(root / "m.irpa")
    pickled = shutil.copytree(folder, root / "torch")
    state = safetensors.torch.load_file(folder / "model.safetensors")
    torch.save(state, pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    return {
        "safetensors": (folder, "model.safetensors"),
        "torch": (pickled, "pytorch_model.bin"),
        "gguf": (root / "m.gguf", ""),
        "irpa": (root / "m.irpa", ""),
    }


def logits_or_refusal(source):
    try:
        return stl.LLM(source).logits([1, 2, 3])
    except stl.InputError as error:
        assert len(str(error)) < 2000
        return None


def copy_of(source, name, folder):
    copy = (shutil.copytree if name else shutil.copy)(source, folder / source.name)
    return copy, copy / name


@pytest.mark.parametrize("kind", ["safetensors", "torch", "gguf", "irpa"])
def test_a_truncated_file_is_refused_or_was_only_padded(files, kind, tmp_path):
    source, file = copy_of(*files[kind], tmp_path)
    data, expected = file.read_bytes(), logits_or_refusal(source)
    generator = random.Random(0)
    for size in [*range(0, 40, 3), *(int(len(data) ** generator.random()) for _ in range(40))]:
        file.write_bytes(data[:size])
        got = logits_or_refusal(source)
        assert got is None or got.equal(expected), size


@pytest.mark.parametrize("kind", ["safetensors", "torch", "gguf", "irpa"])
def test_a_damaged_header_never_gets_past_as_another_error(files, kind, tmp_path):
    """None of these formats has a checksum, so a changed number may well give another model."""
    source, file = copy_of(*files[kind], tmp_path)
    data, generator, refusals = file.read_bytes(), random.Random(0), 0
    for _ in range(ROUNDS):
        damaged, at = bytearray(data), int(20000 ** generator.random() ** 0.5)
        noise = generator.choice([b"\xff" * 8, b"\0", generator.randbytes(1), b"9"])
        damaged[at : at + len(noise)] = noise
        file.write_bytes(damaged)
        refusals += logits_or_refusal(source) is None
    assert refusals > 20


def places_in(value):
    """Every (container, key) of a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


def with_an_odd_value(text, generator):
    value = json.loads(text)
    container, key = generator.choice(places_in(value))
    container[key] = generator.choice(ODD_VALUES)
    return json.dumps(value)


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_odd_values_in_a_config(files, name, tmp_path):
    source, file = copy_of(files["safetensors"][0], name, tmp_path)
    text, generator, refusals = file.read_text(), random.Random(0), 0
    for _ in range(ROUNDS):
        file.write_text(with_an_odd_value(text, generator))
        refusals += logits_or_refusal(source) is None
    assert refusals


def test_odd_values_in_a_datasets_index(files, tmp_path):
    index, *entries = irpa.read(files["irpa"][0]).values()
    generator, refusals = random.Random(0), 0
    for _ in range(3 * ROUNDS):
        text = with_an_odd_value(index.read().tobytes(), generator)
        irpa.write(tmp_path / "m.irpa", [irpa.Entry.of_text(index.name, text), *entries], "")
        refusals += logits_or_refusal(tmp_path / "m.irpa") is None
    assert refusals > 200


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_survives_the_archive(seed, tmp_path):
    generator = random.Random(seed)
    torch.manual_seed(seed)

    def leaf():
        shape = [generator.randrange(5) for _ in range(generator.randrange(4))]
        dtype = generator.choice([torch.float32, torch.bfloat16, FP8, torch.int8, torch.int64])
        matrix = (generator.randint(1, 9), generator.randint(1, 300))
        choices = [
            stl.PrimitiveTensor((torch.randn(shape) * 50).to(dtype)),
            random_tensor(generator.choice(list(LAYOUTS)), matrix, seed),
            stl.StaticScaledQuantizer(scale=torch.rand(3) + 1, dtype=FP8),
            stl.DynamicScaledQuantizer(dtype=torch.int8, per="tensor", amax_bound=3.5),
        ]
        return generator.choice(choices)

    parts = ["blk", "0", "é 你", '"\\\n', "x" * 300]
    names = (
        ".".join([*generator.choices(parts, k=generator.randrange(4)), f"w{n}"]) for n in range(12)
    )
    theta, properties = (
        stl.Theta({name: leaf() for name in names}),
        {"a": generator.choices(ODD_VALUES, k=4)},
    )
    stl.Dataset(properties, theta).save(tmp_path / "d.irpa")
    loaded = stl.Dataset.load(tmp_path / "d.irpa")
    assert (loaded.properties, list(loaded.root_theta.flatten())) == (
        properties,
        list(theta.flatten()),
    )
    for name, before in theta.flatten().items():
        after = loaded.root_theta.tensor(name)
        assert (after.to_record(), after.plane_types) == (before.to_record(), before.plane_types)
        for key, plane in before.planes.items():
            assert np.array_equal(raw_bytes(after.planes[key].load()), raw_bytes(plane.load()))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 'x' * 10**10 }}", "more than 512 MiB"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
    ],
)
def test_a_chat_template_is_contained(llama, template, message):
    tokenizer = replace(Model.of(stl.load(llama)).tokenizer, chat_template=template)
    with pytest.raises(stl.InputError, match=message):
        tokenizer.encode_chat([], reply=True)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "..", ""])
def test_a_shard_cannot_leave_its_folder(llama, name, tmp_path):
    source = shutil.copytree(llama, tmp_path / "m")
    (source / "model.safetensors").rename(tmp_path / "model.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(stl.InputError, match="outside its folder"):
        stl.load(source)


def test_code_in_a_checkpoint_is_not_run(llama, tmp_path):
    source = edited_copy(llama, tmp_path / "m", {"auto_map": {"AutoConfig": "custom.Config"}})
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert stl.LLM(source).logits([1]).equal(stl.LLM(llama).logits([1]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 10**6}, "from 1 to 4096"),
        ({"head_dim": 10**6}, "the limit is 1,024"),
        ({"vocab_size": 2**31}, "from 1 to 16777216"),
        ({"extra": json.loads("[" * 40 + "]" * 40)}, "nesting .* the limit is 32"),
    ],
)
def test_a_config_past_a_limit_is_refused(llama, config, message, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_copy(llama, tmp_path / "m", config))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("model.safetensors", struct.pack("<Q", 2**40)),
        ("m.gguf", struct.pack("<4sIQQ", b"GGUF", 3, 2**40, 0)),
        ("m.gguf", struct.pack("<4sIQQQcIIQ", b"GGUF", 3, 0, 1, 1, b"k", 9, 0, 2**40)),
        ("m.irpa", struct.pack("<4sHH4Q", b"IRPA", 0, 0, 88, 0, 0, 2**40)),
    ],
)
def test_a_header_past_a_limit_is_refused(llama, name, header, tmp_path):
    source = shutil.copytree(llama, tmp_path / "m")
    (source / name).write_bytes(header + bytes(100))
    with pytest.raises(stl.InputError, match="limit"):
        stl.load(source if name == "model.safetensors" else source / name)
