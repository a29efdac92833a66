import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig

import sharktank_like as stl
from sharktank_like.checkpoints.hf import safetensors_files
from sharktank_like.checkpoints.writing.compressed_folder import write_compressed_tensors
from sharktank_like.models.decoder import Model
from tests.helpers import families
from tests.helpers.common import (
    FIXTURES,
    FP8,
    TEXT,
    edited_copy,
    error,
    random_tokens,
    reference_logits,
    slow_but,
    with_leaves,
    write_llama,
)
from tests.helpers.layouts import random_tensor
from tests.helpers.llamas import LINEAR_ROPE, LLAMA3_ROPE
from tests.helpers.quantized import SMALL_LLAMA

TOKENS = random_tokens(24)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    sizes = SMALL_LLAMA | {"intermediate_size": 192}
    return stl.load(write_llama(tmp_path_factory.mktemp("small"), **sizes))


def in_layout(dataset, name):
    leaves = dataset.root_theta.flatten()
    matrices = [n for n, leaf in leaves.items() if n.startswith("blk") and len(leaf.shape) == 2]
    return with_leaves(dataset, {n: random_tensor(name, leaves[n].shape) for n in matrices})


def check_written(dataset, folder, tolerance=1e-4):
    write_compressed_tensors(dataset, folder)
    expected = stl.LLM(dataset).logits(TOKENS)
    assert error(reference_logits(folder, TOKENS), expected) < tolerance
    assert error(stl.LLM(folder).logits(TOKENS), expected) < 1e-5


def without_source_config(dataset):
    """As release 0.1 saved it."""
    return replace(Model.of(dataset), source_config={}).to_dataset()


def written_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("scheme", ["fp8", "fp8-tensor", "fp8-weight"])
def test_transformers_runs_our_fp8(small, scheme, tmp_path):
    check_written(stl.quantize(small, scheme, exclude="ffn_gate", quantize_head=True), tmp_path)


@pytest.mark.parametrize(
    "layout",
    [
        "fp8 in tiles",
        "int8 per channel",
        "int8 in groups of 32",
        "int4 in groups of 32",
        "int4 in groups of 128",
        "int4 per channel",
        "uint8 in groups of 64",
    ],
)
def test_transformers_runs_every_layout_that_the_format_has(small, layout, tmp_path):
    check_written(in_layout(small, layout), tmp_path)


@pytest.mark.parametrize("layout", ["int8 per channel", "uint8 in groups of 64"])
def test_int8_activations_differ_only_by_rounding(small, layout, tmp_path):
    inputs = {"blk.0.ffn_down.q_input": stl.DynamicScaledQuantizer(dtype=torch.int8)}
    check_written(with_leaves(in_layout(small, layout), inputs), tmp_path, tolerance=0.02)


@pytest.mark.parametrize("per_head", [False, True])
def test_static_scales_of_inputs_and_of_the_cache(per_head, tmp_path):
    keys = stl.StaticScaledQuantizer(scale=torch.tensor([0.01, 0.02]), dtype=FP8)
    changes = {"blk.0.attn_k.q_cache": keys} if per_head else {}
    check_written(with_leaves(stl.load(FIXTURES / "modelopt"), changes), tmp_path)


@pytest.mark.parametrize("rope", [LINEAR_ROPE, LLAMA3_ROPE], ids=["linear", "llama3"])
def test_rope_scaling_is_recovered(rope, tmp_path):
    source = write_llama(tmp_path / "hf", **SMALL_LLAMA, rope_parameters=rope)
    check_written(without_source_config(stl.quantize(source, "fp8-weight")), tmp_path / "out")


@pytest.mark.parametrize(
    "name",
    [
        "mistral",
        "ministral",
        "qwen",
        "qwen2, yarn",
        "qwen3, window per layer, biases, yarn",
        "internlm2",
        "gptj",
        "gptj, all rotary, tied",
        "bloom",
        "falcon",
        "falcon, new decoder",
        "mixtral",
        "qwen3_moe, normalized, a dense layer",
    ],
)
def test_transformers_runs_each_family(name, tmp_path):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), "fp8-weight")
    check_written(dataset, tmp_path / "kept")
    check_written(without_source_config(dataset), tmp_path / "stated")
    family = name.partition(",")[0]
    expected = {"qwen": "qwen2", "internlm2": "llama"}.get(family, family)
    assert [written_config(tmp_path / f)["model_type"] for f in ("kept", "stated")] == [
        expected
    ] * 2


NEWER_FAMILIES = {  # with the type that is written where the source's config is not
    "gemma": "gemma",
    "gemma2, no caps, the second slides": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "mistral",
    "phi3, longrope on a part, tied": "phi3",
    "olmo2": "olmo2",
    "olmo3": "olmo3",
    "granite": "granite",
    "smollm3, a window, biases": "smollm3",
    "gpt_neox": "gpt_neox",
    "gpt_neox, sequential, scaled, tied": "gpt_neox",
    "mistral3": "ministral3",
    "qwen2_moe": "qwen2_moe",
    "glm4_moe": "glm4_moe",
}


@pytest.mark.parametrize(
    "name", slow_but(["gemma3", "gpt_neox", "mistral3", "glm4_moe"], NEWER_FAMILIES)
)
def test_transformers_runs_each_newer_family(name, tmp_path):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), "fp8-weight")
    check_written(dataset, tmp_path / "kept")
    check_written(without_source_config(dataset), tmp_path / "stated")
    assert written_config(tmp_path / "stated")["model_type"] == NEWER_FAMILIES[name]


WRITTEN_FROM_THEIR_SOURCE = {
    "deepseek_v2": "deepseek_v2",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v3, rotary in halves, unnormalized": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "gemma4_text": "gemma4_text",
    "gemma4": "gemma4_text",
    "qwen3_next": "qwen3_next",
    "qwen3_next, biases, a dense layer": "qwen3_next",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


@pytest.mark.parametrize(
    "name", slow_but(["kimi_k25", "gemma4", "qwen3_next"], WRITTEN_FROM_THEIR_SOURCE)
)
def test_transformers_runs_the_families_that_need_their_sources_config(name, tmp_path):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), "fp8-weight")
    check_written(dataset, tmp_path / "out")
    assert written_config(tmp_path / "out")["model_type"] == WRITTEN_FROM_THEIR_SOURCE[name]
    with pytest.raises(stl.InputError, match="with the config of a Hugging Face source"):
        write_compressed_tensors(without_source_config(dataset), tmp_path / "stated")


def decompressed(folder):
    """The folder's tensors, with each weight decoded by compressed-tensors."""
    config = QuantizationConfig.model_validate(written_config(folder)["quantization_config"])
    (group,) = config.config_groups.values()
    state = safetensors.torch.load_file(folder / "model.safetensors")
    for module in [
        key.removesuffix("weight_scale") for key in state if key[-12:] == "weight_scale"
    ]:
        keys = [key for key in state if key.startswith(module + "weight")]
        own = {key.removeprefix(module): state.pop(key) for key in keys}
        compressor = BaseCompressor.get_value_from_registry(group.format)
        state[module + "weight"] = compressor.decompress(own, group)["weight"].float()
    return state


def with_stacks(state, is_gpt_oss):
    """transformers loads these families' experts only as stacks."""
    for first in [key for key in state if ".experts.0.down_proj." in key]:
        experts, key = first.split(".0.down_proj.")
        gate, up, down = (
            torch.stack([state.pop(f"{experts}.{n}.{part}_proj.{key}") for n in range(5)])
            for part in ("gate", "up", "down")
        )
        both = torch.stack([gate, up], 2).flatten(1, 2) if is_gpt_oss else torch.cat([gate, up], 1)
        for name, stack in (("gate_up_proj", both), ("down_proj", down)):
            stack = stack.mT if is_gpt_oss and key == "weight" else stack
            state[f"{experts}.{name}" + "_bias" * (key == "bias")] = stack.contiguous()
    return state


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    "name",
    slow_but(
        ["gpt_oss", "deepseek_v3"],
        ["gpt_oss", "deepseek_v3", "gemma4_text, experts, keys as values", "qwen3_5_moe_text"],
    ),
)
def test_mixtures_in_4_bit_floats_decode_to_our_model(name, scheme, tmp_path):
    sizes = {"hidden_size": 96, "intermediate_size": 64, "moe_intermediate_size": 32}
    if name == "deepseek_v3":
        sizes |= {"q_lora_rank": 32, "v_head_dim": 16}
    elif name == "qwen3_5_moe_text":
        sizes |= {"shared_expert_intermediate_size": 32, "linear_value_head_dim": 16}
    dataset = stl.quantize(families.write(name, tmp_path / "hf", **sizes), scheme)
    write_compressed_tensors(dataset, out := tmp_path / "out")
    expected = stl.LLM(dataset).logits(TOKENS)
    assert error(stl.LLM(out).logits(TOKENS), expected) < 1e-5
    state = decompressed(out)
    plain = edited_copy(out, tmp_path / "plain", {"quantization_config": None})
    state = with_stacks(state, name == "gpt_oss") if name[0] == "g" else state
    safetensors.torch.save_file(state, plain / "model.safetensors")
    # It decodes to bf16, which holds MXFP4 exactly and NVFP4 to 2⁻⁹.
    errors = (reference_logits(plain, TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < (1e-4 if scheme == "mxfp4" else 0.02)


@pytest.mark.parametrize("name", ["phi3", "bloom"])
def test_a_fused_module_gets_a_copy_of_a_shared_scale_for_each_row(name, tmp_path, caplog):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), "fp8-tensor")
    check_written(dataset, tmp_path / "out")
    assert "each has a copy of its own" in caplog.text


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("phi3", {"attn_k": "int8"}),
        ("phi3", {"ffn_up": "fp8-weight"}),
        ("gemma4_text, experts, keys as values", {"attn_v": "fp8-tensor"}),
    ],
)
def test_the_nodes_of_one_module_must_be_quantized_alike(name, override, tmp_path):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), "fp8", override=override)
    with pytest.raises(stl.InputError, match="are one module"):
        write_compressed_tensors(dataset, tmp_path / "out")


def test_a_head_that_transformers_renames_may_be_quantized(tmp_path):
    source = families.write("gpt_neox", tmp_path / "hf")
    check_written(stl.quantize(source, "fp8-weight", quantize_head=True), tmp_path / "out")


def test_unusual_rope_settings_need_the_sources_config(tmp_path):
    source = families.write("qwen2, yarn's options", tmp_path / "hf")
    stl.quantize(source, "fp8-weight").save(tmp_path / "saved.irpa")
    dataset = stl.load(tmp_path / "saved.irpa")
    check_written(dataset, tmp_path / "out")
    with pytest.raises(stl.InputError, match="rope scaling"):
        write_compressed_tensors(without_source_config(dataset), tmp_path / "out")


def test_a_config_that_no_longer_describes_the_dataset_is_not_written(llama, tmp_path, caplog):
    model = Model.of(stl.quantize(llama, "fp8-weight"))
    decoder = replace(model.decoder, blocks=model.decoder.blocks[:1])
    leaves = model.theta.flatten()
    kept = {n: leaves[n] for n in leaves if n.startswith("blk.0.") or not n.startswith("blk.")}
    check_written(replace(model, decoder=decoder, theta=stl.Theta(kept)).to_dataset(), tmp_path)
    assert written_config(tmp_path)["num_hidden_layers"] == 1
    assert "does not describe this dataset" in caplog.text


def test_keys_about_the_sources_files_are_not_kept(llama, tmp_path):
    about_files = {
        "_name_or_path": "elsewhere",
        "transformers_version": "0.1",
        "transformers_weights": "model.safetensors",
        "auto_map": {"AutoConfig": "custom.Config"},
        "torch_dtype": "float16",
    }
    source = edited_copy(llama, tmp_path / "hf", about_files)
    assert stl.load(source).fingerprint() == stl.load(llama).fingerprint()
    write_compressed_tensors(stl.quantize(source, "fp8"), tmp_path / "out")
    assert not about_files.keys() & written_config(tmp_path / "out").keys()
    kept = stl.load(tmp_path / "out").properties["source_config"]
    assert not {"written_by", "quantization_config"} & kept.keys()


def test_a_large_model_is_split_and_keeps_its_tokenizer(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "_SHARD_BYTES", 100_000)
    check_written(stl.quantize(llama, "fp8-weight"), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 3
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), Model.of(stl.load(llama))
    assert theirs.encode(TEXT) == ours.tokenizer.encode(TEXT)
    assert Model.of(stl.load(tmp_path)).end_tokens == ours.end_tokens


@pytest.mark.parametrize(
    ("name", "leaf", "message"),
    [
        ("ffn_up.weight", "int5 with offsets", "up_proj is .* 5 bits in groups of 32 with offsets"),
        ("ffn_up.weight", "int4 with a column index", "up_proj is .* a column index"),
        ("ffn_up.premul_input", torch.ones(64), "up_proj has a premul_input"),
        ("ffn_up.weight", torch.ones(192, 64), "up_proj rounds its input, but not its weight"),
        ("ffn_up.q_input", stl.DynamicScaledQuantizer(dtype=FP8, amax_bound=9), "amax .* to 9"),
        ("ffn_up.q_input", stl.DynamicScaledQuantizer(dtype=torch.float8_e5m2), "float8_e5m2"),
    ],
)
def test_what_the_format_cannot_hold_is_named(small, name, leaf, message, tmp_path):
    leaf = random_tensor(leaf, (192, 64)) if isinstance(leaf, str) else leaf
    dataset = with_leaves(stl.quantize(small, "fp8"), {f"blk.0.{name}": leaf})
    with pytest.raises(stl.InputError, match=message):
        write_compressed_tensors(dataset, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "scheme", "message"),
    [
        ("gpt2", "fp8", "cannot hold this architecture"),
        ("bloom, slow but exact", "fp8", "cannot hold this architecture"),
        ("mistral", "none", "no weight of this model is quantized"),
    ],
)
def test_a_model_that_the_format_cannot_hold_is_named(name, scheme, message, tmp_path):
    dataset = stl.quantize(families.write(name, tmp_path / "hf"), scheme)
    with pytest.raises(stl.InputError, match=message):
        write_compressed_tensors(dataset, tmp_path / "out")


def test_only_an_earlier_output_is_replaced_and_only_by_a_whole_one(small, llama, tmp_path):
    with pytest.raises(stl.InputError, match="neither an empty folder nor an earlier"):
        write_compressed_tensors(stl.quantize(small, "fp8"), llama)
    folder = tmp_path / "out"
    write_compressed_tensors(stl.quantize(llama, "fp8"), folder)
    (folder / "README.md").write_text("mine")
    damaged = with_leaves(small, {"output_norm.weight": torch.full([64], torch.nan)})
    with pytest.raises(stl.InputError, match="NaN"):
        write_compressed_tensors(stl.quantize(damaged, "fp8"), folder)
    assert written_config(folder)["hidden_size"] == 72
    write_compressed_tensors(stl.quantize(small, "fp8"), folder)
    names = {path.name for path in tmp_path.rglob("*")}
    assert names == {"out", "README.md", "config.json", "model.safetensors"}
