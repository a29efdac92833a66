"""Bundles in IREE's real CUDA and HIP drivers, on a mock of the vendors' libraries."""

import json
import shutil

import pytest
import torch

import sharktank_like as stl
from benchmarks import gpu_check
from benchmarks.gpu_speed.prepare import LLAMA_3_8B, prepare
from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import runtime_tool
from tests.helpers.common import SMOLLM, compiled, error, slow_but, write_llama
from tests.helpers.mock_gpu import HOST, NAMES, MockGpu
from tests.helpers.serving import serving

PROMPT = [5, 6, 7, 8]
WRITE_COMBINED = 4
GENERATE = f"""
import sharktank_like as stl
folder, driver, device = sys.argv[1:]
interpret(folder, driver=driver)
llm = stl.LLM(folder, device=device)
gigabytes_in_use = llm._engine.new_cache(10**6)
print(llm.logits({PROMPT}).tolist())
for n, token in enumerate(llm.stream({PROMPT}, max_new_tokens=6, ignore_eos=True)):
    print(token)
    note(f"token{{n}}", driver)
"""
COMMAND = "from sharktank_like.tools import cli\nsys.exit(cli.main(sys.argv[1:]))"


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    return MockGpu(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="module")
def two_blocks(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("two_blocks"), torch.float16, num_hidden_layers=2)


@pytest.fixture(scope="module")
def two_gpus(two_blocks, tmp_path_factory):
    options = {"target": "sm_89", "tensor_parallelism_size": 2, "max_seq_len": 64}
    return compiled(two_blocks, tmp_path_factory.mktemp("two_gpus"), **options)


def generate(mock, folder, source, device, tolerance=5e-3, **variables):
    run = mock.run(GENERATE, folder, device.partition(":")[0], device, **variables)
    logits, *tokens = map(json.loads, run.out.splitlines())
    eager = stl.LLM(source, activation_dtype=Bundle(folder).manifest.activation_dtype)
    assert error(torch.tensor(logits), eager.logits(PROMPT)) < tolerance
    assert tokens == eager.generate(PROMPT, max_new_tokens=6, ignore_eos=True)
    return run


@pytest.mark.slow
def test_a_gpu_bundle_is_served(mock, one_block, tmp_path):
    bundle = compiled(one_block, tmp_path, target="h100", bs_decode=(1, 16), max_seq_len=64)
    script = """
from tests.helpers.serving import serving
interpret(sys.argv[1])
with serving(sys.argv[1]) as served:
    for choice in served.complete([[5, 6, 7], [9] * 40], max_tokens=3, logprobs=0).choices:
        print(choice.logprobs.token_logprobs)
"""
    got = list(map(json.loads, mock.run(script, bundle).out.splitlines()))
    with serving(one_block) as eager:
        expected = eager.complete([[5, 6, 7], [9] * 40], max_tokens=3, logprobs=0).choices
    assert error(got, [choice.logprobs.token_logprobs for choice in expected]) < 0.02


def assert_steady(run):
    step = run.after("token4")
    assert step.of("launch")
    assert step.of("allocate", "free", "instantiate") == []
    brought_back = [int(c.words[0]) for c in step.of("copy") if int(c.words[2]) == HOST]
    assert sorted(brought_back) == [4, 8]  # the token, and its logit


def test_steady_decode_allocates_nothing_and_brings_back_its_token(mock, h100_bundle, one_block):
    run = generate(mock, h100_bundle, stl.quantize(one_block, "fp8"), "cuda", tolerance=0.1)
    assert_steady(run)
    assert len(run.after("token4").of("launch", "fill")) <= 11 + 4
    on_host = [int(call.words[2]) for call in run.of("allocate") if call.words[0] == "host"]
    assert on_host
    assert not any(flags & WRITE_COMBINED for flags in on_host)


@pytest.mark.parametrize("size", slow_but([1], [1, 2]))
def test_hip(mock, two_blocks, size, tmp_path):
    bundle = compiled(two_blocks, tmp_path / "out", target="mi300x", tensor_parallelism_size=size)
    run = generate(mock, bundle, two_blocks, "hip", MOCK_GPUS=2)
    assert_steady(run)
    assert len({call.gpu for call in run.of("launch")}) == size


@pytest.mark.slow
def test_tensor_parallelism_uses_each_gpus_own_context(mock, two_gpus, two_blocks):
    run = generate(mock, two_gpus, two_blocks, "cuda://2,1", MOCK_GPUS=3)
    for kind in ("module", "allocate", "launch"):
        assert {call.gpu for call in run.of(kind)} == {1, 2}
    assert sorted((call.gpu, *call.words) for call in run.of("peer")) == [(1, "2"), (2, "1")]
    assert run.after("token4").of("launch")
    assert run.after("token4").of("allocate") == []


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["cuda", "hip"])
def test_a_cache_grows_on_each_gpu(mock, two_gpus, two_blocks, driver, tmp_path):
    script = """
import sharktank_like as stl
from sharktank_like.runtime import generation
folder, driver = sys.argv[1:]
interpret(folder, driver=driver)
generation.NEW_TOKENS_AT_FIRST = 0
for n, token in enumerate(stl.LLM(folder).stream(range(2, 34), max_new_tokens=2, ignore_eos=True)):
    print(token)
    note(f"token{n}", driver)
"""
    bundle = two_gpus
    if driver == "hip":
        bundle = compiled(two_blocks, tmp_path / "out", target="mi300x", tensor_parallelism_size=2)
    run, manifest = mock.run(script, bundle, driver, MOCK_GPUS=2), Bundle(bundle).manifest
    eager = stl.LLM(two_blocks, activation_dtype=manifest.activation_dtype)
    expected = eager.generate(range(2, 34), max_new_tokens=2, ignore_eos=True)
    assert list(map(int, run.out.split())) == expected
    two_pages = str(2 * manifest.devices[0].page_elements * 2)
    copies = [call.words[1:] for call in run.after("token0").of("copy") if two_pages in call.words]
    assert copies == [["0", "0"], ["1", "1"]]


@pytest.mark.slow
def test_gpus_without_peer_access_exchange_through_the_host(mock, two_gpus, two_blocks):
    run = generate(mock, two_gpus, two_blocks, "cuda", MOCK_GPUS=2, MOCK_NO_PEERS=1)
    assert "GPUs 0 and 1 have no peer access" in run.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "stages", "outlined"),
    [(1, 2, False), (2, 2, False), (3, 1, False), (3, 1, True), (2, 2, True)],
)
def test_other_ways_to_share_gpus(mock, two_blocks, ranks, stages, outlined, tmp_path, monkeypatch):
    if outlined:
        monkeypatch.setattr("sharktank_like.export.paged_llm.MOST_INLINED_BLOCKS", 0)
    sizes = {"tensor_parallelism_size": ranks, "pipeline_parallelism_size": stages}
    bundle = compiled(two_blocks, tmp_path / "out", target="sm_89", max_seq_len=64, **sizes)
    run = generate(mock, bundle, two_blocks, "cuda", MOCK_GPUS=4)
    assert {call.gpu for call in run.of("launch")} == set(range(ranks * stages))
    if ranks > 1:
        validation = mock.run(f"interpret(sys.argv[2])\n{COMMAND}", "validate", bundle, MOCK_GPUS=4)
        assert "It ran on mock 0, mock 1" in validation.out


@pytest.mark.slow
def test_portable_kernels_reach_their_gpus_too(mock, one_block, tmp_path):
    """The mock cannot run these, but it refuses any in the wrong context."""
    options = {"target": "sm_89", "gpu_kernels": "portable", "tensor_parallelism_size": 2}
    bundle = compiled(one_block, tmp_path / "out", **options)
    run = mock.run(COMMAND, "generate", bundle, "--tokens=1,2", "--max-new-tokens=3", MOCK_GPUS=2)
    assert {call.gpu for call in run.of("launch")} == {0, 1}


def test_any_thread_may_call_and_keeps_its_own_context(mock, h100_bundle):
    script = """
import ctypes
from concurrent.futures import ThreadPoolExecutor
import sharktank_like as stl
sys.modules["torch"] = sys.modules["triton"] = None
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_long()
cuda.cuCtxSetCurrent(ctypes.c_long(1))
llm = stl.LLM(sys.argv[1], device="cuda://1")
def answer(length):
    return llm.generate([1] * length, max_new_tokens=3, ignore_eos=True)
with ThreadPoolExecutor(3) as pool:
    answers = pool.map(answer, [1, 40, 70])
    assert [len(tokens) for tokens in answers] == [3, 3, 3]
llm.generate([1], max_new_tokens=2)
cuda.cuCtxGetCurrent(ctypes.byref(context))
assert context.value == 1
"""
    run = mock.run(script, h100_bundle, MOCK_GPUS=2)
    assert {call.gpu for call in run.of("module", "allocate", "launch")} == {1}


def test_a_forked_child_is_told_to_spawn(mock, h100_bundle):
    script = """
from tests.helpers.process_scripts import error_of, in_child, stl
llm = stl.LLM(sys.argv[1])
stream = llm.stream([1], max_new_tokens=3, ignore_eos=True)
next(stream)
def refused():
    print(error_of(llm.generate, [1]), error_of(stl.LLM, sys.argv[1]), error_of(next, stream))
in_child(refused)
assert len(list(stream)) == 2
"""
    assert mock.run(script, h100_bundle, timeout=60).out.count("the `spawn` method") == 3


def test_iree_run_module_finds_the_versioned_library_too(mock, h100_bundle):
    """No kernel runs in that process, so validation must notice."""
    run = mock.run(COMMAND, "validate", h100_bundle, "--device=cuda", status=1)
    assert "It ran on mock 0" in run.out
    assert run.of("error") == []


def test_the_readmes_line_for_iree_launches_the_kernels(mock, h100_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(h100_bundle, tmp_path / "out"))
    write_readme(bundle)
    lines = (bundle.folder / "README.md").read_text().splitlines()
    program, *flags = next(line for line in lines if "--module=" in line).split()
    shutil.copy(mock.folder / NAMES["cuda"], tmp_path / "libcuda.so")
    script = "import os\nos.chdir(sys.argv[1])\nos.execv(sys.argv[2], sys.argv[2:])"
    run = mock.run(script, bundle.folder, runtime_tool(program), *flags, LD_LIBRARY_PATH=tmp_path)
    assert "1x1x301xf32=" in run.out
    assert run.of("launch")


def test_a_library_that_has_only_irees_name_is_found(mock, two_gpus, tmp_path):
    shutil.copy(mock.folder / NAMES["cuda"], tmp_path / "libcuda.so")
    flags = ("--tokens=1", "--max-new-tokens=2")
    run = mock.run(COMMAND, "generate", two_gpus, *flags, LD_LIBRARY_PATH=tmp_path, MOCK_GPUS=2)
    assert {call.gpu for call in run.of("module")} == {0, 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cuInit", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuLaunchKernel", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_the_drivers_own_error_reaches_the_user(mock, h100_bundle, call, message):
    run = mock.run(
        COMMAND, "generate", h100_bundle, "--tokens=1", status=2, timeout=60, MOCK_FAIL=call
    )
    assert message in run.err
    assert "Traceback" not in run.err


def test_a_damaged_library_is_named(mock, h100_bundle, tmp_path):
    (tmp_path / NAMES["cuda"]).write_text("x" * 100)
    run = mock.run(
        COMMAND, "generate", h100_bundle, "--tokens=1", status=2, LD_LIBRARY_PATH=tmp_path
    )
    assert "libcuda.so.1 does not load" in run.err
    assert "invalid ELF header" in run.err


def test_iree_cannot_yet_reuse_a_graph(mock, h100_bundle):
    """Asked for graphs, it builds them anew for each call. Once it does not, we should ask."""
    script = "from iree.runtime import flags\nflags.parse_flags('--cuda_use_streams=false')\n"
    script += GENERATE.replace("interpret(folder, driver=driver)", "").replace(
        "print(llm.logits", "#"
    )
    step = mock.run(script, h100_bundle, "cuda", "cuda").after("token4")
    assert len(step.of("instantiate")) == len(step.of("graph")) > 0


def test_the_planned_scratch_memory_is_what_calls_take(mock, h100_bundle):
    script = """
import sharktank_like as stl
llm = stl.LLM(sys.argv[1])
llm.generate([1], max_new_tokens=1)
note("score")
llm.logits([1] * 160)
"""
    allocated = mock.run(script, h100_bundle).after("score").of("allocate")
    (device,) = Bundle(h100_bundle).manifest.devices
    _, *scratch = (int(call.words[1]) for call in allocated if call.words[0] == "device")
    assert device.scratch_bytes / 2 < sum(scratch) <= device.scratch_bytes


@pytest.mark.slow
def test_the_benchmark_for_a_card(mock, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = LLAMA_3_8B | sizes | {"num_attention_heads": 4, "num_key_value_heads": 2}
    prepare(tmp_path / "kit", "h100", config, tokens=32, launches=2)
    start = "import runpy\nsys.argv.pop(0)\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    kernels = "interpret(sys.argv[1] + '/fp8', sys.argv[1] + '/bf16')\n"
    report = json.loads(
        mock.run(kernels + start, tmp_path / "kit", "--repeats=1", "--torch-device=cpu").out
    )
    for name, tolerance in (("fp8", 0.15), ("bf16", 0.03)):
        assert report[name]["numbers"]["passed"]
        assert report[name]["model"]["torch_decode_logits_differ_by"] < tolerance
    decode = [row for row in report["fp8"]["kernels"] if row["phase"] == "decode"]
    assert len(decode) == 11
    assert [row["peer"] for row in decode if "peer" in row].count("torch._scaled_mm") == 4

    absent = ["torch", "triton", "tokenizers", "jinja2", "rich", "iree.compiler"]
    bare = f"sys.modules.update(dict.fromkeys({absent}))\nsys.path.remove('')\n"
    idle = mock.run(bare + start, tmp_path / "kit", "--repeats=1", status=1)
    assert not json.loads(idle.out)["fp8"]["numbers"]["passed"]  # as no kernel ran


@pytest.mark.slow
def test_the_standalone_check_finds_the_versioned_library(mock, h100_bundle, tmp_path):
    """It starts again in a process where no kernel runs, so it must report a failure."""
    gpu_check.record(h100_bundle, tmp_path / "eager.npz", prompt_tokens=4, new_tokens=2)
    script = "from benchmarks import gpu_check\ngpu_check.main()"
    run = mock.run(script, "check", h100_bundle, tmp_path / "eager.npz", "--repeats=1", status=1)
    assert json.loads(run.out)["device"] == "mock 0"


@pytest.mark.slow
def test_smollm2_for_an_h100_validates_and_answers(mock, command, tmp_path):
    outcome = command("build", SMOLLM, "-o", tmp_path / "out", "--target=h100", "--device=cpu")
    assert outcome.status == 0, outcome.out
    assert "Triton's interpreter" in outcome.out
    flags = ("--chat", "--prompt=What is the capital of France?", "--max-new-tokens=7")
    run = mock.run(f"interpret(sys.argv[2])\n{COMMAND}", "generate", tmp_path / "out", *flags)
    assert run.out.strip() == "The capital of France is Paris."
