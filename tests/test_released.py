"""What release 0.1 wrote still opens, and what it offered is still there."""

import inspect
import json
import pkgutil
import platform
import re
import shutil

import numpy as np
import pytest

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.support import records
from sharktank_like.tools.cli import COMMANDS
from sharktank_like.types.quantizers import Quantizer
from tests.helpers.common import FIXTURES, error, exported

FORMAT_1 = FIXTURES / "format_1"
INTERFACE = json.loads((FORMAT_1 / "interface.json").read_text())
TOKENS = list(range(2, 22))


def is_within(old, new):
    """Records may gain fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_a_dataset_with_a_tokenizer():
    llm = stl.LLM(FORMAT_1 / "dataset.irpa")
    assert error(llm.logits([5, 6, 7, 8]), np.load(FORMAT_1 / "logits.npy")) < 1e-4
    assert isinstance(llm.generate("It", chat=True, max_new_tokens=2), str)


def test_a_dataset_with_every_record(tmp_path):
    dataset = stl.Dataset.load(FORMAT_1 / "every_record.irpa")
    dataset.save(tmp_path / "again.irpa")
    assert (tmp_path / "again.irpa").read_bytes() == (FORMAT_1 / "every_record.irpa").read_bytes()
    rounded = stl.LLM(dataset).logits(TOKENS)
    # Roundings may flip on another processor, so the close comparison is without them.
    dataset.transform(lambda leaf: None if isinstance(leaf, Quantizer) else leaf)
    expected = np.load(FORMAT_1 / "every_record.npy")
    assert error(stl.LLM(dataset).logits(TOKENS), expected) < 1e-4 < error(rounded, expected) < 1


@pytest.mark.parametrize("name", [".", "bundle", "pipeline", "gpu"])
def test_a_manifest_opens_whole(name):
    bundle = Bundle(FORMAT_1 / name)
    stored = json.loads((bundle.folder / "manifest.json").read_text())
    assert is_within(stored, records.to_json(bundle.manifest))
    assert name == "." or bundle.probes()


def test_a_manifest_says_how_to_rebuild():
    assert f"build {FORMAT_1 / 'dataset.irpa'} " in Bundle(FORMAT_1).rebuild_command()
    assert "--tensor-parallelism-size=2" in Bundle(FORMAT_1).rebuild_command()
    assert "--override=ffn_down=int8" in Bundle(FORMAT_1 / "pipeline").rebuild_command()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the bundle is for x86-64")
def test_a_bundle_runs_validates_against_its_source_and_is_replaced(tmp_path, monkeypatch, command):
    monkeypatch.chdir(FORMAT_1)
    folder = shutil.copytree("bundle", tmp_path / "b")
    assert error(stl.LLM(folder).logits(TOKENS[:4]), np.load("bundle.npy")) < 1e-4
    outcome = command("validate", folder)
    assert "each step agrees" in outcome.out, outcome.err
    assert exported("checkpoint", folder).manifest.compilation is None
    assert not (folder / "model.vmfb").exists()


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_a_name_takes_the_same_arguments(name):
    thing, released = pkgutil.resolve_name(name), INTERFACE["names"][name]
    if not released:
        return
    words, signature = released.split(), inspect.signature(thing)
    positional = [word.strip("=") for word in words if not word.startswith("*")]
    assert list(signature.parameters)[: len(positional)] == positional
    named = [word for word in words if not word.startswith("*") or word.startswith("*,")]
    signature.bind(**{word.strip("*,="): None for word in named})
    signature.bind(**{word.strip("*,"): None for word in named if not word.endswith("=")})


@pytest.mark.parametrize("names", INTERFACE["flags"])
def test_a_command_takes_the_same_flags(names, command):
    name, module = names.split()
    assert COMMANDS[name] == module
    listed = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", command(name, "--help").out))
    assert set(INTERFACE["flags"][names].split()) <= listed
