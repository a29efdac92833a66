"""One process per stage, on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import sharktank_like as stl
from tests.helpers import process_scripts
from tests.helpers.common import compiled, slow_but

GENERATE = ["-m", "sharktank_like.tools.generate"]
ENDLESS = """
import sys, sharktank_like as stl
from sharktank_like.tools._command import Command
def run(args):
    llm = stl.LLM(sys.argv[1])
    print("running", file=sys.stderr, flush=True)
    for _ in range(100_000):
        llm.generate([5, 6], temperature=1, ignore_eos=True)
sys.exit(Command(None, lambda parser: None, run)([]))
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def start():
    """Starts Python, and sees to it that the process ends."""
    processes = []

    def start(*arguments, **environment):
        processes.append(
            subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | LOOPBACK | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def torchrun(port):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def test_torchrun_prints_the_continuation_once(sharded_bundle, start):
    arguments = [*GENERATE, sharded_bundle, "--prompt", "It was"]
    process = start(*torchrun(free_port()), "--nproc-per-node=2", *arguments)
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert out.split() == stl.LLM(sharded_bundle).generate("It was").split()


@pytest.mark.slow
def test_each_of_two_nodes_needs_only_its_own_stage(sharded_bundle, start, tmp_path):
    port, nodes = free_port(), []
    for node in range(2):
        others = shutil.ignore_patterns(f"*.stage{1 - node}.*")
        folder = shutil.copytree(sharded_bundle, tmp_path / str(node), ignore=others)
        launch = [*torchrun(port), "--nnodes=2", f"--node-rank={node}"]
        nodes.append(start(*launch, *GENERATE, folder, "--tokens", "5,6", "--json"))
    (first, err), (second, _) = (node.communicate(timeout=120) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0], err
    assert json.loads(first)["completions"] == [stl.LLM(sharded_bundle).generate([5, 6])]
    assert second == ""


@pytest.mark.parametrize(
    "fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)]
)
def test_when_a_process_dies_or_goes_silent_the_other_stops(sharded_bundle, start, fate):
    port = free_port()
    survivor, victim = (
        start("-c", ENDLESS, sharded_bundle, WORLD_SIZE="2", RANK=rank, MASTER_PORT=port)
        for rank in "01"
    )
    assert "running\n" in iter(victim.stderr.readline, "")
    victim.send_signal(fate)
    _, err = survivor.communicate(timeout=60)
    assert survivor.returncode == 2, err
    assert "another process of the pipeline has died or does not answer" in err
    assert "Traceback" not in err


def run_everywhere(start, script, bundle, count):
    """The scripts assert for themselves."""
    world = {"WORLD_SIZE": str(count), "MASTER_PORT": free_port()}
    arguments = process_scripts.__file__, script, bundle
    processes = [start(*arguments, RANK=str(rank), **world) for rank in range(count)]
    errors = "".join(process.communicate(timeout=120)[1] for process in processes)
    assert [process.returncode for process in processes] == [0] * count, errors
    assert "Traceback" not in errors


SCRIPTS = [
    "all_interrupted",
    "disagreements",
    "threads",
    "growing_cache",
    "fork_in_a_pipeline",
    "exit_beside_threads",
    "exit_handlers",
]


@pytest.mark.parametrize("script", slow_but(["all_interrupted", "disagreements"], SCRIPTS))
def test_no_hang_and_no_abort(sharded_bundle, start, script):
    run_everywhere(start, script, sharded_bundle, 2)


@pytest.fixture(scope="module")
def three_stages(llama, tmp_path_factory):
    return compiled(llama, tmp_path_factory.mktemp("three_stages"), pipeline_parallelism_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS[:3])
def test_nor_with_a_stage_in_the_middle(three_stages, start, script):
    run_everywhere(start, script, three_stages, 3)


def test_the_number_of_processes_must_fit(sharded_bundle, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(stl.InputError, match="takes 2 processes, not 3"):
        stl.LLM(sharded_bundle)
