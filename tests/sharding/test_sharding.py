"""Sharded bundles, against the unsharded eager model and in the compiler's IR."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch

import sharktank_like as stl
from sharktank_like.export.compiler import run_compiler
from sharktank_like.models.decoder import Model
from sharktank_like.sharding.ranks import split_model
from sharktank_like.sharding.stages import split_blocks
from tests.helpers.common import (
    FP8,
    compiled,
    error,
    exported,
    placed_ir,
    random_tokens,
    reference_logits,
    validate,
    with_leaves,
    write_llama,
)
from tests.helpers.layouts import random_tensor

TOKENS = random_tokens(40)
ONE_BLOCK = {"num_hidden_layers": 1, "vocab_size": 97}


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(8, 2, 4), (9, 3, 2)])
def test_unquantized_logits_do_not_depend_on_the_size(tmp_path, heads, kv_heads, size):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 8}
    source = write_llama(tmp_path / "m", **ONE_BLOCK, **shape)
    bundle = compiled(
        source, tmp_path / "out", tensor_parallelism_size=size, kv_cache_dtype="float32"
    )
    assert error(stl.LLM(bundle).logits(TOKENS), reference_logits(source, TOKENS)) < 1e-5
    assert validate(bundle).passed


def test_stages_and_ranks_together(sharded_bundle, llama, tmp_path, command):
    assert error(stl.LLM(sharded_bundle).logits(TOKENS), reference_logits(llama, TOKENS)) < 1e-5
    prompts = ["It was", "the"]
    assert stl.LLM(sharded_bundle).generate(prompts) == stl.LLM(llama).generate(prompts)
    assert validate(sharded_bundle).passed
    assert "parameters.stage1.rank1.irpa" in command("inspect", sharded_bundle).out
    cache = json.loads((sharded_bundle / "config.json").read_text())["paged_kv_cache"]
    assert sum(cache["paged_kv_block_size_elements_per_device"]) == 3 * 2 * 2 * 32 * 12


def test_a_fault_on_one_rank_of_a_later_stage_is_found(sharded_bundle, llama, tmp_path):
    name = "blk.2.ffn_norm.weight"  # every rank has a copy
    dataset = stl.load(llama)
    with_leaves(dataset, {name: dataset.root_theta.tensor(name).dequantize() * 1.05}).save(
        tmp_path / "bad.irpa"
    )
    donor = exported(
        tmp_path / "bad.irpa",
        tmp_path / "donor",
        tensor_parallelism_size=2,
        pipeline_parallelism_size=2,
    )
    patient = shutil.copytree(sharded_bundle, tmp_path / "patient")
    shutil.copy(donor.folder / "parameters.stage1.rank0.irpa", patient)
    report = validate(patient)
    assert (report.first_divergent_block, report.failures[0].result) == (2, "ffn_norm")


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "size"), [("fp8", 3), ("fp8-tensor", 2)])
def test_a_dynamic_scale_is_taken_across_the_ranks(tmp_path, scheme, size):
    """With a cache of codes, premultipliers, a tied table and 16-bit activations on top."""
    source = write_llama(tmp_path / "m", **ONE_BLOCK, tie_word_embeddings=True)
    codes = FP8 if size == 3 else torch.int8
    leaves = {
        "blk.0.attn_k.q_cache": stl.StaticScaledQuantizer(
            scale=torch.tensor([0.02, 0.05]), dtype=codes
        ),
        "blk.0.attn_v.q_cache": stl.StaticScaledQuantizer(scale=0.03, dtype=codes),
        "blk.0.ffn_down.premul_input": torch.linspace(0.1, 3, 100),
        "blk.0.attn_v.premul_input": torch.linspace(0.5, 2, 72),
    }
    dataset = with_leaves(stl.quantize(source, scheme), leaves)
    options = {
        "tensor_parallelism_size": size,
        "activation_dtype": "float32" if size == 3 else "bfloat16",
    }
    assert stl.build(dataset, tmp_path / "out", **options).passed


@pytest.mark.slow
def test_padding_of_the_vocabulary_is_never_chosen(tmp_path):
    dataset = stl.load(write_llama(tmp_path / "m", **ONE_BLOCK))
    dataset = with_leaves(dataset, {"output.bias": torch.full([97], -100.0)})
    assert stl.build(
        dataset, tmp_path / "out", scheme="none", tensor_parallelism_size=2, top_k=2
    ).passed
    llm = stl.LLM(tmp_path / "out")
    assert llm.logits(TOKENS).max() < 0
    assert llm.generate(TOKENS, max_new_tokens=8) == stl.LLM(dataset).generate(
        TOKENS, max_new_tokens=8
    )


@pytest.mark.slow
def test_shards_follow_groups_and_the_bias_is_added_once(tmp_path):
    sizes = {"hidden_size": 200, "num_attention_heads": 2, "intermediate_size": 96}
    leaves = {
        "blk.0.ffn_down.weight": random_tensor("int4 in groups of 32", (200, 96)),
        "blk.0.attn_output.weight": random_tensor("int4 in groups of 128", (200, 200)),
    }
    dataset = with_leaves(stl.load(write_llama(tmp_path / "m", **ONE_BLOCK, **sizes)), leaves)
    ranks = split_model(Model.of(dataset), 2)
    assert [rank.theta.tensor("blk.0.ffn_up.weight").shape[0] for rank in ranks] == [64, 32]
    assert ["blk.0.ffn_down.bias" in rank.theta for rank in ranks] == [True, False]
    assert ranks[1].theta.tensor("blk.0.attn_output.weight").origin == (0, 100)
    assert stl.build(dataset, tmp_path / "out", tensor_parallelism_size=2).passed


def test_stages_are_balanced_by_bytes(tmp_path):
    model = Model.of(stl.load(write_llama(tmp_path, num_hidden_layers=8, vocab_size=1500)))
    assert [len(run) for run in split_blocks(model, 3)] == [2, 4, 2]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tensor-parallelism-size=7", "more than the 6 query heads"),
        ("--pipeline-parallelism-size=4", "more than the 3 blocks"),
    ],
)
def test_too_many_devices_are_refused(llama, tmp_path, command, flag, message):
    outcome = command("export", llama, "-o", tmp_path / "out", flag)
    assert outcome.status == 2
    assert message in outcome.err


def test_in_decode_no_barrier_lies_between_one_rank_and_the_next(llama, tmp_path):
    bundle = exported(llama, tmp_path, tensor_parallelism_size=2, skip_prefill=True)
    flags = ["--compile-to=stream", *bundle.manifest.target_flags]
    functions = run_compiler(bundle.folder / "model.mlir", *flags).stdout.split("util.func")
    (decode,) = (f for f in functions if f.startswith(" public @decode_bs1$async"))
    waves = re.findall(r"^( +)stream.cmd.concurrent \{$(.*?)^\1\}", decode, re.M | re.S)
    with_products = [wave for _, wave in waves if "stream.cmd.dispatch @norm_to_linear" in wave]
    assert {wave.count("stream.cmd.dispatch") for wave in with_products} == {2}


@pytest.mark.parametrize(("size", "per_all_reduce"), [(2, 2), (4, 8), (6, 12)])
def test_placement_and_transfers_in_the_ir(llama, tmp_path, size, per_all_reduce):
    """A CPU computes the right numbers even when the placement is wrong."""
    bundle = exported(llama, tmp_path / "out", tensor_parallelism_size=size, skip_decode=True)
    owners, transfers, weights_used, cache_uses = {}, Counter(), set(), 0
    for line in placed_ir(bundle, "@prefill_bs1$async"):
        defined, _, op = line.strip().partition(" = ")
        devices = [int(number) for number in re.findall(r"@__device_(\d+)", op)]
        owned = [name for name in re.findall(r"%[\w.#]+", op) if name in owners]
        if weight := re.match(r'util.global.load.* @"rank(\d+).*!stream.resource', op):
            owners[defined] = int(weight[1])
        elif cache := re.match(r"stream.tensor.import.* consume %arg(\d+)", op):
            owners[defined] = int(cache[1]) - 4
            assert devices == [owners[defined]]
        elif op.startswith("stream.timepoint.await"):
            group, _, count = defined.partition(":")
            for number, name in enumerate(re.findall(r"%\w+", op.split(" => ")[1].split(" : ")[0])):
                if name in owners:
                    owners[f"{group}#{number}" if count else group] = owners[name]
        elif op.startswith(("stream.async.transfer", "stream.async.clone")):
            assert not owned, "a weight or a cache is copied"
            transfers[tuple(devices)] += len(set(devices)) > 1
        elif op.startswith("stream.async.dispatch"):
            assert {owners[name] for name in owned} <= set(devices), line
            weights_used |= {name for name in owned if name.startswith("%rank")}
            cache_uses += any(not name.startswith("%rank") for name in owned)
            results = op.rpartition(" -> ")[2].strip("()").split(", ")
            for number, result in enumerate(results):  # a cache that is updated gets a new name
                if result.partition("{")[0] in owners:
                    name = defined.partition(":")[0] + (f"#{number}" if len(results) > 1 else "")
                    owners[name] = devices[0]

    assert len(weights_used) == sum(len(device.parameters) for device in bundle.manifest.devices)
    assert cache_uses == 3 * 2 * size  # per block and rank, one dispatch writes and one reads
    # Two all-reduces per block and one for the embedding; four arguments out, and the logits back.
    assert transfers.total() == (2 * 3 + 1) * per_all_reduce + 5 * (size - 1)
    if size > 2:
        through_first = sum(count for pair, count in transfers.items() if 0 in pair)
        assert through_first < 0.7 * transfers.total()
