"""The project as users install it: outside the checkout, with only what it declares."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers.common import ROOT, write_llama

USERS_SCRIPT = """
import models, ops, tools
import sharktank_like as stl

assert models.MINE and ops.MINE and tools.MINE and "site-packages" in stl.__file__
assert len(stl.LLM("out").generate([1, 2], max_new_tokens=3, ignore_eos=True)) == 3
assert stl.LLM("m").logits([1, 2]).shape == (2, 301) and stl.ops.linear
"""


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("repository") / "project"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "out", "tests")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (["init"], ["add", "."], ["commit", "--message=copy"]):
        run("git", *identity, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", repository.parent, repository)
    return next(repository.parent.glob("*.whl"))


def test_the_wheel_holds_every_module_in_one_package(wheel):
    package = ROOT / "sharktank_like"
    sources = (path for top in package.iterdir() for path in [top, *top.rglob("*")])
    expected = {str(p.relative_to(ROOT)) for p in sources if p.suffix in (".py", ".typed")}
    assert {n for n in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in n} == expected


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_build_works_beside_a_users_own_packages(source, wheel, repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
    for name in ("models", "ops", "tools"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("MINE = True")
    write_llama(tmp_path / "m", tokenizer=True, num_hidden_layers=1)
    assert "Passed" in run(programs / "sharktank-like", "build", "m", "-o", "out", cwd=tmp_path)
    run(programs / "python", "-c", USERS_SCRIPT, cwd=tmp_path)
    for name in ("quantize_dataset", "export_paged_llm"):
        assert "SOURCE" in run(programs / name, "--help", cwd=tmp_path)
    shutil.rmtree(tmp_path / "venv")
