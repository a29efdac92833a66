"""Forks, exits, Ctrl-C and threads cause no hang and no abort."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import process_scripts
from tests.helpers.common import slow_but

SCRIPTS = [
    "fork",
    "fork_beside_a_thread",
    "exit_beside_threads",
    "exit_handlers",
    "interrupt",
    "threads",
]


def run(script, source):
    """The scripts assert for themselves. What fails in a thread or at exit only prints."""
    arguments = [sys.executable, process_scripts.__file__, script, source]
    threads = os.environ | {"OMP_NUM_THREADS": "2"}  # with one, a fork has none to lose
    done = subprocess.run(arguments, env=threads, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("script", SCRIPTS)
def test_compiled(float_bundle, script):
    run(script, float_bundle)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_sharded(sharded_bundle, script):
    run(script, sharded_bundle)


@pytest.mark.parametrize("script", slow_but(["fork"], SCRIPTS))
def test_eager(llama, script):
    run(script, llama)


def test_a_child_does_not_load_another_model_in_its_parents_place(float_bundle, tmp_path):
    run("fork_after_the_bundle_changed", shutil.copytree(float_bundle, tmp_path / "copy"))
