"""Modules for aarch64, run by IREE's own aarch64 build under qemu-user."""

import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.types.quantizers import BlockQuantizer
from sharktank_like.validation.run_module import ModuleRunner
from sharktank_like.validation.runners import Runners
from tests.helpers.common import compiled, validate, write_llama
from tests.helpers.layouts import DEPTH, LAYOUTS, products, random_tensor

pytestmark = pytest.mark.slow

TARGET, LIBRARIES = "cpu:neoverse-n1", Path("/usr/aarch64-linux-gnu")


@pytest.fixture(scope="module")
def emulated_tool(tmp_path_factory):
    if not shutil.which("qemu-aarch64") or not LIBRARIES.exists():
        pytest.skip("this needs Debian's qemu-user and libstdc++6-arm64-cross")
    folder = tmp_path_factory.mktemp("aarch64")
    wanted = f"iree-base-runtime=={metadata.version('iree-base-runtime')}"
    flags = ["--no-deps", "--platform=manylinux_2_28_aarch64", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, wanted], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        Path(tool := wheel.extract("iree/_runtime_libs/iree-run-module", folder)).chmod(0o755)
    script = folder / "run"
    script.write_text(f'#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L {LIBRARIES} {tool} "$@"\n')
    script.chmod(0o755)
    return str(script)


def test_the_module_itself_validates(emulated_tool, tmp_path, monkeypatch):
    source = write_llama(tmp_path / "m", num_hidden_layers=1)
    dataset = stl.quantize(source, "int4", override={"attn_*": "int8", "ffn_down": "fp8"})
    folder = compiled(dataset, tmp_path / "out", target=TARGET, bs_decode=(1, 4))
    assert Bundle(folder).manifest.cpu_features == ("dotprod",)
    devices, archives = Placement(threads=2).on_cpu(1), {"model": folder / "parameters.irpa"}
    runner = ModuleRunner(folder / "model.vmfb", archives, devices, tmp_path)
    monkeypatch.setattr(Runners, "of_stage", lambda *_: runner)
    monkeypatch.setattr(
        "sharktank_like.validation.run_module.runtime_tool", lambda _: emulated_tool
    )
    report = validate(folder)
    assert report.passed, report


@pytest.mark.parametrize("name", [n for n in LAYOUTS if "int" in n and "index" not in n])
def test_every_integer_layout_with_the_instruction_spelled_out(name):
    torch.manual_seed(0)
    leaves = {"a": random_tensor(name, (45, DEPTH)), "b": random_tensor(name, (9, DEPTH), 1)}
    theta = stl.Theta(leaves | {"bias": torch.randn(9), "q": BlockQuantizer()})
    report = stl.validate_layer(products, theta, torch.randn(1, DEPTH), target=TARGET)
    assert report.passed, report
