import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import run_compiler
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.runtime.devices import Placement, runtime_tool
from sharktank_like.runtime.llm import open_engine
from tests.helpers.common import (
    FP8,
    compiled,
    error,
    exported,
    random_tokens,
    reference_logits,
    validate,
    with_leaves,
    write_llama,
)


def cache_copies(mlir, flags):
    stream = run_compiler("-", "--compile-to=stream", *flags, stdin=mlir)
    assert stream.returncode == 0, stream.stderr
    # Only a cache's size is not a constant.
    return len(re.findall(r"stream\.cmd\.copy .*, %\d+ : ", stream.stdout))


def test_the_cache_is_updated_in_place(tmp_path):
    source = write_llama(tmp_path / "m", vocab_size=320)  # so that no logits are cut from a panel
    bundle = exported(source, tmp_path / "out", "fp8")
    mlir, flags = (bundle.folder / "model.mlir").read_text(), bundle.manifest.target_flags
    assert cache_copies(mlir, flags) == 0
    assert cache_copies(mlir.replace("=> consume ", "=> "), flags) > 0


def test_each_distinct_block_is_traced_once(tmp_path):
    source = write_llama(tmp_path / "deep", num_hidden_layers=16)
    stl.quantize(source, exclude="blk.5").save(tmp_path / "mixed.irpa")
    mlir = (exported(tmp_path / "mixed.irpa", tmp_path / "out").folder / "model.mlir").read_text()
    assert (
        len(re.findall(r"util.func private @block", mlir)) == 2 * 2 + 1
    )  # prefill, its last block, decode
    assert len(re.findall(r"util.call @block", mlir)) == 16 * 3 * 2  # three entries, three probes


def test_prefill_takes_only_the_last_token_through_the_last_feed_forward(fp8_bundle):
    mlir = (fp8_bundle / "model.mlir").read_text()
    entry = re.search(r"public @prefill_bs1\$async.*?util\.return", mlir, re.S)[0]
    hidden = re.findall(r"util.call @block.* -> .*(tensor<1x.x\d+xf32>)", entry)
    assert ["?" in shape for shape in hidden] == [True, True, False]
    engine, spans = open_engine(fp8_bundle, Placement()), [Span(random_tokens(40), 0, [1, 2])]
    last, every = (
        engine.run(Call.of(kind, spans, 1, 32), engine.new_cache(3)).logits
        for kind in ("prefill", "score")
    )
    assert np.array_equal(last[0, 0], every[0, 39])


def test_decode_and_prefill_get_their_own_kernels(fp8_bundle):
    kernels = [k for k in Bundle(fp8_bundle).manifest.kernels if k.op == "fused_linear"]
    uses = {(k.kernel.rpartition("_")[2], entry) for k in kernels for entry in k.entries}
    assert {entry for form, entry in uses if form == "prefill"} == {"prefill_bs1", "score_bs1"}
    assert ("decode", "decode_bs1") in uses
    assert not any(kernel.drawback for kernel in kernels)


def test_a_tied_table_is_stored_once(tmp_path):
    source = write_llama(tmp_path / "tied", tie_word_embeddings=True, vocab_size=8192)
    size = (exported(source, tmp_path / "out").folder / "parameters.irpa").stat().st_size
    assert size < 1.1 * (source / "model.safetensors").stat().st_size


def test_config_json_has_exactly_sharktanks_keys(float_bundle):
    assert json.loads((float_bundle / "config.json").read_text()) == {
        "module_name": "module",
        "module_abi_version": 1,
        "max_seq_len": 160,
        "transformer_block_count": 3,
        "attn_head_dim": 12,
        "prefill_batch_sizes": [1, 4],
        "decode_batch_sizes": [1, 4],
        "has_prefill_position": True,
        "logits_normalization": "none",
        "top_k": None,
        "paged_kv_cache": {
            "block_seq_stride": 32,
            "attention_head_count_kv": 2,
            "device_block_count": 512,
            "kv_cache_dtype": "float32",
            "paged_kv_block_size_elements_per_device": [3 * 2 * 2 * 32 * 12],
        },
    }


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        ("prefill_bs1", ["1x32xi64=7", "1xi64=0", "1xi64=1"]),
        ("prefill_bs1$async", ["1x32xi64=7", "1xi64=0", "1xi64=1"]),
        ("decode_bs1", ["1x1xi64=7", "1xi64=1", "1xi64=0"]),
    ],
)
def test_the_calling_convention_by_hand(float_bundle, llama, tmp_path, function, inputs):
    arguments = [f"--input={value}" for value in (*inputs, "1x1xi64=1", "2x4608xf32=0")]
    files = [
        f"--module={float_bundle}/model.vmfb",
        f"--parameters=model={float_bundle}/parameters.irpa",
    ]
    call = [f"--function={function}", *arguments, f"--output=@{tmp_path}/y.npy"]
    subprocess.run([runtime_tool("iree-run-module"), *files, *call], check=True)
    assert error(np.load(tmp_path / "y.npy"), reference_logits(llama, [7])[None]) < 1e-5


def test_a_bundle_can_be_moved(fp8_bundle, tmp_path):
    moved = shutil.copytree(fp8_bundle, tmp_path / "my modèls")
    assert stl.LLM(moved).generate("It") == stl.LLM(fp8_bundle).generate("It")
    assert validate(moved).passed


def test_a_dataset_from_python_is_kept_in_the_bundle(llama, tmp_path):
    """With only some layers quantized, and quantizers of every kind."""
    static = {
        f"blk.{block}.attn_{name}.q_input": stl.StaticScaledQuantizer(scale=scale, dtype=FP8)
        for block, scales in ((0, [0.1, 0.1, 0.1]), (2, [0.1, 0.2, 0.1]))
        for name, scale in zip("qkv", scales, strict=True)
    }
    dataset = with_leaves(
        stl.quantize(llama, "fp8-tensor", exclude="blk.1", quantize_head=True), static
    )
    assert stl.build(dataset, tmp_path / "out", bs_decode=3, bs_prefill=2).passed
    assert validate(tmp_path / "out").passed
    (tmp_path / "out" / "dataset.irpa").unlink()
    assert len(stl.LLM(tmp_path / "out").generate([5], max_new_tokens=3, ignore_eos=True)) == 3
    with pytest.raises(stl.InputError, match="--dataset"):
        validate(tmp_path / "out")


def test_top_k_and_an_odd_page_size(llama, tmp_path):
    options = {"top_k": 3, "block_seq_stride": 7, "max_seq_len": 20, "kv_cache_dtype": "float32"}
    assert stl.build(llama, tmp_path / "out", scheme="none", **options).passed
    ours, eager = stl.LLM(tmp_path / "out"), stl.LLM(llama)
    assert ours.generate([5, 6], max_new_tokens=15) == eager.generate([5, 6], max_new_tokens=15)
    with pytest.raises(stl.InputError, match="context length of 20"):
        ours.logits(random_tokens(21))


@pytest.mark.parametrize(
    "options",
    [
        {"activation_dtype": "bfloat16", "kv_cache_dtype": "bfloat16", "skip_decode": True},
        {"activation_dtype": torch.float16, "skip_prefill": True, "bs_decode": 11},
        {"target": "cpu:x86-64-v3"},
    ],
)
def test_other_types_and_targets_validate(tmp_path, options):
    source = write_llama(tmp_path / "m", torch.bfloat16, num_hidden_layers=1, head_dim=100)
    assert stl.build(source, tmp_path / "out", **options).passed


def test_a_module_for_another_machine_is_refused_but_its_mlir_is_checked(tmp_path):
    source = write_llama(tmp_path / "m", num_hidden_layers=1)
    bundle = compiled(source, tmp_path / "out", "fp8", target="cpu:neoverse-n1", skip_prefill=True)
    with pytest.raises(
        stl.InputError, match=r"it is for aarch64.*build .* --scheme=fp8 .*--skip-prefill"
    ):
        stl.LLM(bundle)
    report = validate(bundle)
    assert report.passed
    assert "NOT tested" in str(report)


def test_a_bundle_that_cannot_be_trusted_is_refused(fp8_bundle, float_bundle, tmp_path):
    bundle = Bundle(shutil.copytree(fp8_bundle, tmp_path / "out"))
    manifest = bundle.manifest
    for changed, message in (
        (replace(manifest, compilation=None), "is not compiled"),
        (
            replace(manifest, compilation=replace(manifest.compilation, iree_version="3.9.0")),
            "IREE 3.9.0",
        ),
        (replace(manifest, format_version=99), "format version 99"),
    ):
        bundle.update(changed)
        with pytest.raises(stl.InputError, match=message):
            stl.LLM(bundle.folder)
    bundle.update(manifest)
    shutil.copy(float_bundle / "parameters.irpa", bundle.folder)
    with pytest.raises(stl.InputError, match="is not this bundle's"):
        stl.LLM(bundle.folder)
