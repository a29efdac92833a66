"""Validation passes what is right, and catches each kind of planted fault where it is."""

import json
import shutil

import pytest

import sharktank_like as stl
from sharktank_like import ops
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import compile_bundle
from sharktank_like.ops.kernels.cpu import positions as kernels
from tests.helpers.common import compiled, edited_copy, exported, random_tokens, validate
from tests.helpers.families import write_with_model


@pytest.fixture(params=["fp8", "none"])
def scheme(request):
    return request.param


@pytest.fixture
def bundle(scheme, request):
    return request.getfixturevalue("fp8_bundle" if scheme == "fp8" else "float_bundle")


@pytest.mark.parametrize("prompt", [None, [0], [7] * 50, random_tokens(160), "你好" * 9])
def test_a_correct_build_passes_on_any_prompt(bundle, prompt):
    report = validate(bundle, prompt=prompt)
    assert report.passed, report
    assert report.first_divergent_block is None
    assert {check.entry for check in report.checks} == set(Bundle(bundle).manifest.entries)


def test_a_large_bundle_gets_the_same_checks_in_this_process(fp8_bundle, monkeypatch):
    expected = validate(fp8_bundle).checks
    monkeypatch.setattr("sharktank_like.validation.runners.MOST_BYTES_FOR_THE_TOOL", 1000)
    monkeypatch.delattr("sharktank_like.validation.runners.ModuleRunner")
    report = validate(fp8_bundle)
    assert report.checks == expected and "not in iree-run-module" in str(report)


def test_a_large_model_is_probed_in_parts_with_the_same_checks(
    fp8_bundle, llama, tmp_path, monkeypatch
):
    block = stl.quantize(llama, "fp8").root_theta("blk", 0).nbytes
    monkeypatch.setattr("sharktank_like.export.paged_llm.MOST_PROBED_BYTES", 2 * block)
    in_parts = compiled(llama, tmp_path, "fp8")
    (probes,) = Bundle(in_parts).probes().values()
    first = probes["probe_prefill_bs1"]
    blocks = [
        {name.split(".")[1] for name in probe.taps if name.startswith("blk.")}
        for probe in (first, probes[first.continued_by])
    ]
    assert blocks == [{"0", "1"}, {"2"}]
    assert "cache" not in [port.name for port in first.signature.results]
    assert validate(in_parts).checks == validate(fp8_bundle).checks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("qwen3_5", {}, {}),
        ("gemma4_text", {}, {"window_cache": True}),
        ("gemma2", {}, {"tensor_parallelism_size": 2}),
        ("gemma2", {"num_hidden_layers": 4}, {"pipeline_parallelism_size": 2}),
        ("gemma2", {}, {"tensor_parallelism_size": 2, "outlined": True}),
        ("gemma2", {}, {"target": "h100"}),
    ],
)
def test_a_probe_of_one_block_at_a_time_passes(family, changes, options, tmp_path, monkeypatch):
    monkeypatch.setattr("sharktank_like.export.paged_llm.MOST_PROBED_BYTES", 1)
    if options.pop("outlined", False):
        monkeypatch.setattr("sharktank_like.export.paged_llm.MOST_INLINED_BLOCKS", 0)
    config = write_with_model(family, tmp_path / "in", **changes).config.get_text_config()
    report = validate(compiled(tmp_path / "in", tmp_path / "out", **options))
    assert report.passed, report
    blocks = {check.stage for check in report.checks if check.stage.startswith("blk.")}
    assert len(blocks) == config.num_hidden_layers


def weight_off_by_5_percent(state):
    state["model.layers.1.mlp.up_proj.weight"] *= 1.05


def two_layers_swapped(state):
    for name in [name for name in state if ".layers.1." in name]:
        other = name.replace(".layers.1.", ".layers.2.")
        state[name], state[other] = state[other], state[name]


def wrong_rotary_order(state):
    for name, tensor in state.items():
        if "q_proj" in name or "k_proj" in name:
            state[name] = tensor.unflatten(0, (-1, 2, 6)).transpose(1, 2).flatten(0, 2).contiguous()


def wrong_head(state):
    state["lm_head.weight"] *= 1.05


@pytest.mark.parametrize(
    ("fault", "block", "result"),
    [
        (weight_off_by_5_percent, 1, "ffn_up"),
        (two_layers_swapped, 1, "attn_norm"),
        (wrong_rotary_order, 0, "attn_q"),
        (wrong_head, None, "output"),
    ],
)
def test_a_fault_in_the_parameters_is_caught(bundle, scheme, llama, tmp_path, fault, block, result):
    faulty = exported(
        edited_copy(llama, tmp_path / "bad", tensors=fault), tmp_path / "donor", scheme
    )
    patient = shutil.copytree(bundle, tmp_path / "patient")
    shutil.copy(faulty.folder / "parameters.irpa", patient)
    report = validate(patient)
    assert not report.passed
    assert (report.first_divergent_block, report.failures[0].result) == (block, result)


def plant(monkeypatch, op, emit, **options):
    monkeypatch.setattr(op, "kernels", list(op.kernels))
    op.kernel("cpu", "planted", priority=9, **options)(emit)


def test_a_wrong_rotary_order_in_the_kernel_is_caught(llama, scheme, tmp_path, monkeypatch):
    plant(
        monkeypatch,
        ops.rotary,
        lambda trace, x, batch, f, *rest: kernels.rotary(trace, x, batch, f[::-1], *rest),
    )
    report = validate(compiled(llama, tmp_path / "out", scheme, skip_prefill=True))
    assert (report.first_divergent_block, report.failures[0].result) == (0, "rotary_q")


def test_a_lost_cache_write_is_caught_and_the_earlier_bundle_stays(
    llama, bundle, scheme, tmp_path, monkeypatch
):
    def only_in_decode(target, k, **_):
        return k.shape[1] == 1

    output = shutil.copytree(bundle, tmp_path / "out")
    plant(monkeypatch, ops.cache_write, lambda *_: None, accepts=only_in_decode)
    with pytest.raises(stl.ValidationError, match="block 0") as caught:
        stl.build(llama, output, scheme=scheme)
    failed = {
        (check.result, check.entry) for check in caught.value.report.failures if check.block == 0
    }
    assert ("cache", "decode_bs1") in failed
    assert {entry for _, entry in failed} == {"decode_bs1"}
    assert (output / "model.vmfb").read_bytes() == (bundle / "model.vmfb").read_bytes()
    assert (tmp_path / "out.failed" / "model.mlir").exists()


def test_a_fault_in_the_shipped_entry_alone_is_caught(fp8_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(fp8_bundle, tmp_path / "out"))
    before, entry, after = (bundle.folder / "model.mlir").read_text().partition("@decode_bs1$async")
    after = after.replace("blk.2.ffn_norm.weight", "blk.1.ffn_norm.weight", 1)
    (bundle.folder / "model.mlir").write_text(before + entry + after)
    compile_bundle(bundle)
    first = validate(bundle.folder).failures[0]
    assert (first.result, first.entry) == ("logits as probed", "decode_bs1")


def test_the_command_names_the_first_block_to_diverge(fp8_bundle, llama, tmp_path, command):
    fp8_bundle = shutil.copytree(fp8_bundle, tmp_path / "out")
    other = edited_copy(llama, tmp_path / "other", tensors=weight_off_by_5_percent)
    table = command("validate", fp8_bundle, "--dataset", other)
    assert table.status == 1
    assert "the first to diverge is block 1, at ffn_up" in table.out
    record = json.loads(command("validate", fp8_bundle, "--dataset", other, "--json").out)
    assert (record["passed"], record["first_divergent_block"]) == (False, 1)
    record = json.loads(command("validate", fp8_bundle, "--dataset", llama, "--json").out)
    assert (record["passed"], record["first_divergent_block"]) == (True, None)


def test_a_changed_source_is_not_taken_as_the_reference(llama, fp8_bundle, tmp_path):
    source = edited_copy(llama, tmp_path / "source")
    bundle = exported(source, tmp_path / "out", "fp8")
    shutil.rmtree(source)
    edited_copy(llama, source, tensors=wrong_head)
    with pytest.raises(stl.InputError, match=r"has changed.*--dataset"):
        validate(bundle.folder)


def test_another_model_is_refused_as_the_reference(fp8_bundle, llama, tmp_path):
    def narrower(state):
        for name, tensor in state.items():
            if "mlp" in name:
                state[name] = tensor[
                    tuple(slice(0, 64 if n == 100 else n) for n in tensor.shape)
                ].contiguous()

    with pytest.raises(stl.InputError, match="another model"):
        validate(
            fp8_bundle, edited_copy(llama, tmp_path / "m", {"intermediate_size": 64}, narrower)
        )
