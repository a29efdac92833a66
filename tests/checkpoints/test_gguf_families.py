import gguf
import pytest
import torch

import sharktank_like as stl
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.checkpoints.gguf.model import read_model
from sharktank_like.checkpoints.tokenizers.gguf_tokenizer import read_tokenizer
from sharktank_like.models.decoder import Model
from tests.helpers.common import error, random_tokens, slow_but
from tests.helpers.gguf_files import AS_PUBLISHED, write_family
from tests.helpers.gguf_layouts import CASES, IN_BLOCKS, write_layout

TOKENS = random_tokens(24)


@pytest.mark.parametrize("name", AS_PUBLISHED)
@torch.no_grad()
def test_eager_logits_match_transformers(name, tmp_path):
    model, tokens = write_family(name, tmp_path), random_tokens(48)
    expected = model(torch.tensor([tokens])).logits[0]
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_a_layout_of_its_own_matches_transformers(name, tmp_path):
    model, tokens = write_layout(name, tmp_path), random_tokens(48)
    expected = model(torch.tensor([tokens])).logits[0]
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


def logits(metadata, tensors):
    return stl.LLM(read_model(metadata, tensors, "model.gguf")).logits(TOKENS)


def stored(name, folder, kind="F32", **changes):
    write_layout(name, folder, kind, **changes)
    return read_parts(folder / "model.gguf")


def is_packed(tensor):
    return not isinstance(tensor, stl.PrimitiveTensor)


@pytest.mark.parametrize(
    "name", slow_but(["gemma4_text", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"], CASES)
)
def test_a_quantized_layout_stays_packed(name, tmp_path):
    """gpt-oss is published with its experts in MXFP4."""

    def kind(key):
        return "MXFP4" if name == "gpt_oss" and "_exps" in key else "Q4_0"

    metadata, tensors = stored(name, tmp_path, kind, **IN_BLOCKS)
    decoded = {key: stl.PrimitiveTensor(tensor.dequantize()) for key, tensor in tensors.items()}
    assert error(logits(metadata, tensors), logits(metadata, decoded)) < 1e-4
    leaves = stl.load(tmp_path / "model.gguf").root_theta.flatten()
    floats = {k.split(".")[-2] for k, t in leaves.items() if t.shape[1:] and not is_packed(t)}
    floats -= {key.split(".")[-2] for key in leaves if key.endswith("_exps.bias")}
    assert floats <= {"ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "attn_k_b", "attn_v_b"}


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text"])
@torch.no_grad()
def test_gemma_trained_for_q4_0_gives_the_logits_of_its_rounded_weights(name, tmp_path):
    model = write_layout(name, tmp_path, lambda k: "F16" if "embd" in k else "Q4_0", **IN_BLOCKS)
    for key, weight in model.named_parameters():
        if weight.dim() == 2:
            kind = gguf.GGMLQuantizationType["F16" if "embed" in key else "Q4_0"]
            weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    expected = model(torch.tensor([TOKENS])).logits[0]
    assert error(stl.LLM(tmp_path / "model.gguf").logits(TOKENS), expected) < 1e-4


@pytest.mark.parametrize(("name", "depth"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_scales_its_scores_by_width_over_heads(name, depth, tmp_path):
    sizes = {"num_hidden_layers": depth, "query_pre_attn_scalar": 12, "layer_types": None}
    write_layout(name, tmp_path, **sizes)
    ours, theirs = (Model.of(stl.load(s)).decoder for s in (tmp_path / "model.gguf", tmp_path))
    assert ours.blocks[-1].attention.scale == theirs.blocks[-1].attention.scale == 12**-0.5


def test_gemma_4_in_nvfp4_has_the_experts_factors_in_its_global_scales(tmp_path):
    metadata, tensors = stored("gemma4_text, experts, keys as values", tmp_path)
    expected = logits(metadata, tensors)
    for node in ("blk.0.ffn_down_exps", "blk.1.ffn_down_exps"):
        weight, factors = (tensors.pop(f"{node}.{key}").as_torch() for key in ("weight", "scale"))
        tensors[f"{node}.weight"] = stl.PrimitiveTensor(weight * factors[:, None, None])
    assert error(logits(metadata, tensors), expected) < 1e-5


def joined(tensors, name, *parts, join=torch.cat):
    """In each block that has them all, makes one tensor of these."""
    blocks = [key.removesuffix(f"{parts[0]}.weight") for key in tensors if f".{parts[0]}." in key]
    assert blocks
    for block in blocks:
        found = [tensors.pop(f"{block}{part}.weight").as_torch() for part in parts]
        tensors[f"{block}{name}.weight"] = stl.PrimitiveTensor(join(found))


def test_older_deepseek_files_expand_keys_and_values_with_one_matrix(tmp_path):
    metadata, tensors = stored("deepseek_v3", tmp_path)
    expected = logits(metadata, tensors)

    def by_head(parts):
        return torch.cat([parts[0].mT, parts[1]], 1).flatten(0, 1)

    joined(tensors, "attn_kv_b", "attn_k_b", "attn_v_b", join=by_head)
    metadata["deepseek2.attention.head_count_kv"] = 6
    for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
        metadata[key] = metadata.pop(f"{key}_mla")
    assert logits(metadata, tensors).equal(expected)


def test_older_qwen3_next_files_keep_the_projection_of_transformers(tmp_path):
    state = write_layout("qwen3_next", tmp_path).state_dict()
    metadata, tensors = read_parts(tmp_path / "model.gguf")
    expected = logits(metadata, tensors)
    for block in range(3):
        del tensors[f"blk.{block}.attn_qkv.weight"], tensors[f"blk.{block}.attn_gate.weight"]
        fused = state[f"model.layers.{block}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{block}.ssm_in.weight"] = stl.PrimitiveTensor(fused)
    assert logits(metadata, tensors).equal(expected)


def test_newer_qwen3_5_files_join_projections_and_may_predict_ahead(tmp_path, caplog):
    metadata, tensors = stored("qwen3_5_moe_text", tmp_path)
    expected = logits(metadata, tensors)
    joined(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    joined(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    experts = "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"
    joined(tensors, *experts, join=lambda parts: torch.cat(parts, 1))
    tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]
    metadata |= {
        "qwen35moe.block_count": 5,
        "qwen35moe.nextn_predict_layers": 1,
        "qwen35moe.attention.recurrent_layers": [True, True, True, False, False],
    }
    assert logits(metadata, tensors).equal(expected)
    assert "multi-token prediction are not run" in caplog.text


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_text", "gemma3.attention.causal", False),
        ("gemma4_text", "gemma4.rope.dimension_count_swa", 8),
        ("granite", "granite.rope.scaling.finetuned", False),
        ("granite", "granite.expert_count", 4),
        ("glm4_moe", "glm4moe.expert_gating_func", 1),
        ("gpt_oss", "gpt-oss.rope.scaling.yarn_ext_factor", 0.5),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1),
        ("qwen3_next", "qwen3next.ssm.inner_size", 49),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(name, key, value, tmp_path):
    metadata, tensors = stored(name, tmp_path)
    with pytest.raises(stl.InputError, match=f"{key} = {value} is not supported"):
        logits(metadata | {key: value}, tensors)


def test_baichuan_with_40_blocks_has_alibi(tmp_path):
    write_family("baichuan, 1, 13B", tmp_path, num_hidden_layers=40)
    tokens = random_tokens(16)
    expected = stl.LLM(tmp_path).logits(tokens)
    assert error(stl.LLM(tmp_path / "model.gguf").logits(tokens), expected) < 1e-4


def test_older_files_have_a_tensor_for_each_expert(tmp_path):
    write_family("mixtral", tmp_path)
    path = tmp_path / "model.gguf"
    metadata, tensors = read_parts(path)
    for name in [name for name in tensors if "_exps" in name]:
        for number, expert in enumerate(tensors.pop(name).as_torch()):
            tensors[name.replace("_exps", f".{number}")] = stl.PrimitiveTensor(expert)
    assert read_model(metadata, tensors, path).fingerprint() == stl.load(path).fingerprint()


def test_fused_blocks_are_split_without_decoding(tmp_path):
    write_family("falcon", tmp_path, "Q4_0", hidden_size=96)
    fused = read_parts(tmp_path / "model.gguf")[1]["blk.1.attn_qkv.weight"]
    keys = Model.of(stl.load(tmp_path / "model.gguf")).theta.tensor("blk.1.attn_k.weight")
    assert keys.layout == fused.layout
    assert keys.dequantize().equal(fused.dequantize()[96:112])


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", ["aB", "'s", "12345", "!"]),
        ("qwen2", ["aB", "'s", "1", "2", "3", "4", "5", "!"]),
        ("llama-bpe", ["aB", "'s", "123", "45", "!"]),
        ("llama4", ["a", "B's", "123", "45", "!"]),
        ("tekken", ["a", "B", "'s", "1", "2", "3", "4", "5", "!"]),
        ("falcon", ["aB", "'", "s", "123", "45", "!"]),
        ("bloom", ["aB's12345", "!"]),
        ("gpt-4o", ["a", "B's", "123", "45", "!"]),
        ("kimi-k2", ["a", "B's", "123", "45", "!"]),
        ("glm4", ["aB", "'s", "123", "45", "!"]),
        ("dbrx", ["aB", "'s", "123", "45", "!"]),
        ("olmo", ["aB", "'s", "12345", "!"]),
        ("refact", ["aB", "'s", "1", "2", "3", "4", "5", "!"]),
        ("qwen35", ["aB", "'s", "1", "2", "3", "4", "5", "!"]),
        ("deepseek-llm", ["aB", "'", "s", "12345", "!"]),
        ("deepseek-coder", ["aB", "'", "s", "1", "2", "3", "4", "5", "!"]),
        ("deepseek-v3", ["aB", "'so", "123", "45", "!"]),
    ],
)
def test_each_rule_splits_text_its_own_way(rule, words):
    text = "".join(words)
    pieces = sorted({text[i:j] for j in range(len(text) + 1) for i in range(j)}, key=len)
    merges = [f"{piece[:cut]} {piece[cut:]}" for piece in pieces for cut in range(1, len(piece))]
    fields = {"model": "gpt2", "pre": rule, "tokens": pieces, "merges": merges}
    tokenizer = read_tokenizer({f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    assert [pieces[number] for number in tokenizer.encode(text)] == words
