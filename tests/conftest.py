"""Compiling is slow, so the bundles here are shared. Tests copy one before they change it."""

from typing import NamedTuple

import pytest
import torch
import transformers

from sharktank_like.runtime.drivers import find_gpus
from sharktank_like.tools import cli
from tests.helpers.common import compiled, write_llama
from tests.helpers.modules import build_encoder

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), torch.float16, tokenizer=True)


@pytest.fixture(scope="session")
def fp8_bundle(llama, tmp_path_factory):
    return compiled(llama, tmp_path_factory.mktemp("fp8"), "fp8")


@pytest.fixture(scope="session")
def float_bundle(llama, tmp_path_factory):
    """Unquantized and with an f32 cache, so that rounding cannot blur an equality."""
    sizes = {"bs_prefill": (1, 4), "bs_decode": (1, 4)}
    return compiled(llama, tmp_path_factory.mktemp("float"), kv_cache_dtype="float32", **sizes)


@pytest.fixture(autouse=True, scope="session")
def one_batch_size():
    """Each size takes its time to compile, so a test asks for those that it needs."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("CPU_BATCH_SIZES", "GPU_BATCH_SIZES"):
            patch.setattr(f"sharktank_like.building.bundles.{name}", (1,))
        yield


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    """Runs `sharktank-like` in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = cli.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def sharded_bundle(llama, tmp_path_factory):
    sizes = {"tensor_parallelism_size": 2, "pipeline_parallelism_size": 2}
    return compiled(llama, tmp_path_factory.mktemp("sharded"), kv_cache_dtype="float32", **sizes)


@pytest.fixture(scope="session")
def one_block(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_block")
    return write_llama(folder, torch.bfloat16, tokenizer=True, num_hidden_layers=1)


@pytest.fixture(scope="session")
def h100_bundle(one_block, tmp_path_factory):
    return compiled(one_block, tmp_path_factory.mktemp("h100"), "fp8", target="h100")


@pytest.fixture
def vulkan():
    if not find_gpus("vulkan"):
        pytest.skip("there is no Vulkan driver; .ci/run shows how to install lavapipe")


@pytest.fixture(scope="session")
def module_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("module") / "bundle"
    build_encoder(folder)
    return folder
