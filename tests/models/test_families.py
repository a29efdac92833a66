"""Every family, eager, against transformers."""

import json

import gguf
import pytest
import safetensors.torch
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.falcon import modeling_falcon

import sharktank_like as stl
from sharktank_like.checkpoints.gguf.model import read_model
from sharktank_like.checkpoints.hf.folder import translate_config
from sharktank_like.checkpoints.renaming import rename
from sharktank_like.checkpoints.writing.compressed_folder import write_compressed_tensors
from sharktank_like.models.families import FAMILIES
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from tests.helpers.common import (
    FP8,
    ROOT,
    edited_copy,
    error,
    examples,
    random_tokens,
    reference_logits,
)
from tests.helpers.families import LOOKALIKES, VARIANTS, write, write_with_model

TOKENS = random_tokens(45)
CHUNKS = (20, 28)  # then decode steps, across the end of a page


@pytest.fixture(autouse=True)
def unrounded_alibi(monkeypatch):
    """transformers' Falcon rounds ALiBi to bf16. Its Bloom has the same function without that."""
    monkeypatch.setattr(modeling_falcon, "build_alibi_tensor", build_alibi_tensor)


def step_by_step(source):
    """The last logits of two prefill calls and of each decode step, from one cache."""
    engine = open_engine(source, Placement())
    cache, logits, start = engine.new_cache(3), [], 0
    for pages in cache.values():
        pages.fill_(torch.nan)
    tables = {"cache": [2, 1], "window_cache": [1, 2], "state": [2]}
    for stop in (*CHUNKS, *range(CHUNKS[-1] + 1, len(TOKENS) + 1)):
        kind = "prefill" if stop in CHUNKS else "decode"
        call = Call.of(kind, [Span.of(TOKENS[start:stop], start, tables)], 1, engine.limits.stride)
        logits.append(torch.from_numpy(engine.run(call, cache)[0][0, 0]))
        start = stop
    return torch.stack(logits)


def assert_matches(source, expected):
    assert error(stl.LLM(source).logits(TOKENS), expected) < 1e-4
    stepped = torch.cat([expected[CHUNKS[0] - 1, None], expected[CHUNKS[1] - 1 :]])
    assert error(step_by_step(source), stepped) < 1e-4


@torch.no_grad()
def logits_of(model, **arguments):
    return model(torch.tensor([TOKENS]), **arguments).logits[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers(name, tmp_path):
    expected = logits_of(write_with_model(name, tmp_path))
    stl.load(tmp_path).save(tmp_path / "saved.irpa")
    assert_matches(tmp_path / "saved.irpa", expected)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_logits_match_a_model_with_the_same_mathematics(name, tmp_path):
    model, arguments = write_with_model(name, tmp_path), {}
    if name.endswith("13B"):  # at position 0 rotary does nothing, and the mask can carry ALiBi
        ones = torch.ones(1, len(TOKENS))
        future = torch.full((len(TOKENS), len(TOKENS)), -torch.inf).triu(1)
        mask = build_alibi_tensor(ones, model.config.num_attention_heads, torch.float32) + future
        arguments = {"position_ids": ones.long() * 0, "attention_mask": mask[None]}
    assert_matches(tmp_path, logits_of(model, **arguments))


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("mistral", ["sliding_window", "rope_parameters", "rms_norm_eps", "head_dim"]),
        ("mixtral", ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"]),
        ("qwen2, window from a layer on, tied", ["layer_types"]),
        ("falcon", ["multi_query", "parallel_attn", "num_kv_heads", "tie_word_embeddings"]),
        ("llama4_text", ["rope_parameters", "layer_types", "no_rope_layers", "moe_layers"]),
    ],
)
def test_options_that_are_left_out_mean_what_they_do_in_transformers(name, left_out, tmp_path):
    path = write(name, tmp_path) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: config[key] for key in config.keys() - set(left_out)}))
    assert_matches(tmp_path, reference_logits(tmp_path, TOKENS))


def test_the_published_gpt2_has_no_outer_name_and_stores_its_masks(tmp_path):
    def as_published(state):
        for name in list(state):
            state[name.removeprefix("transformer.")] = state.pop(name)
        state["h.0.attn.bias"] = torch.ones(1, 1, 160, 160).tril()

    expected = logits_of(write_with_model("gpt2", tmp_path / "new"))
    assert_matches(edited_copy(tmp_path / "new", tmp_path / "old", None, as_published), expected)


def test_what_is_not_used_is_told(tmp_path, caplog):
    stl.load(write("llama4", tmp_path / "llama4"))
    assert "only the language model is read" in caplog.text
    stl.load(write("qwen", tmp_path / "qwen"))
    assert "use_dynamic_ntk and use_logn_attn only acts past 160 tokens" in caplog.text


@pytest.mark.parametrize(
    ("sizes", "has_alibi", "has_unit_head"),
    [
        ({"hidden_size": 4096, "vocab_size": 64000, "max_position_embeddings": 4096}, False, False),
        ({"hidden_size": 5120, "vocab_size": 64000, "model_max_length": 4096}, True, False),
        ({"hidden_size": 4096, "vocab_size": 125696, "model_max_length": 4096}, False, True),
        ({"hidden_size": 5120, "vocab_size": 125696, "max_position_embeddings": 4096}, True, True),
    ],
)
def test_the_published_baichuans_are_told_apart(sizes, has_alibi, has_unit_head, tmp_path, caplog):
    rest = {"num_attention_heads": 32, "num_hidden_layers": 1, "intermediate_size": 8}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "baichuan", **sizes, **rest}))
    translation = translate_config(tmp_path)
    assert (translation.decoder.blocks[0].attention.rotary is None) == has_alibi
    assert translation.names["output"].unit_rows == has_unit_head
    assert not caplog.text


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w3.weight"
FUSED = "transformer.h.1.self_attention.query_key_value.weight"


@pytest.mark.parametrize(
    ("name", "config", "tensors", "message"),
    [
        ("gpt2", {"is_causal": False}, None, "is_causal = False is not"),
        ("gptj", {"rotary_dim": 14}, None, "a head's 12 channels, not 14"),
        ("falcon, new decoder", {"parallel_attn": False}, None, "parallel_attn = False is not"),
        ("falcon", {"num_ln_in_parallel_attn": 2}, None, "num_ln_in_parallel_attn = 2 is not"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, None, "need a sliding_window"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, None, "supported are full_attention"),
        ("qwen2", {"layer_types": ["full_attention"]}, None, "should list all 2 layers"),
        ("internlm2", {"rope_scaling": {"other": 2}}, None, "rope_scaling.other = 2 is not"),
        ("qwen", {"use_cache_quantization": True}, None, "use_cache_quantization = True"),
        ("internlm", {"rotary": {"type": "other"}}, None, "rotary.type = 'other' is not"),
        ("mixtral", {"num_experts_per_tok": 5}, None, "cannot choose 5 of 4 experts"),
        ("mixtral", {"num_local_experts": 3}, None, "experts.3.w1.weight is not part of"),
        ("mixtral", None, lambda s: s.pop(EXPERT), f"{EXPERT} (blk.1.ffn_up_exps.weight) is miss"),
        ("mixtral", None, lambda s: s.update({EXPERT: s[EXPERT][1:]}), "cannot be stacked"),
        ("bloom", None, lambda s: s.update({FUSED: s[FUSED][1:]}), "but needs 216 outputs"),
    ],
)
def test_a_bad_checkpoint_is_named(name, config, tensors, message, tmp_path):
    folder = edited_copy(write(name, tmp_path / "good"), tmp_path / "bad", config, tensors)
    with pytest.raises(stl.InputError) as caught:
        stl.load(folder)
    assert str(caught.value).count(message) == 1


def static(scale):
    return stl.StaticScaledQuantizer(scale=scale, dtype=FP8)


def quantized_and_renamed(folder, is_quantized, extra):
    """Returns the renamed leaves, having checked them against those of the decoded checkpoint."""
    state = stl.Theta(safetensors.torch.load_file(folder / "model.safetensors")).flatten()
    per_row = stl.DynamicScaledQuantizer(dtype=FP8)
    state |= {
        name: per_row.quantize(state[name].dequantize()) for name in state if is_quantized(name)
    }
    decoded = {name: stl.PrimitiveTensor(tensor.dequantize()) for name, tensor in state.items()}
    leaves = rename(state | extra, translate_config(folder), "").flatten()
    for name, expected in rename(decoded, translate_config(folder), "").flatten().items():
        assert leaves[name].dequantize().equal(expected.dequantize())
    return leaves


def test_a_fused_module_hands_on_its_codes_and_quantizers(tmp_path):
    attention = "model.layers.0.attention"
    extra = {
        f"{attention}.wqkv.q_input": static(1),
        f"{attention}.k_proj.q_cache": static(2),
        f"{attention}.v_proj.q_cache": static(3),
    }
    leaves = quantized_and_renamed(write("internlm2", tmp_path), lambda n: "wqkv" in n, extra)
    assert leaves["blk.0.attn_k.weight"].dtype == FP8
    assert [leaves[f"blk.0.attn_{letter}.q_input"].scale for letter in "qkv"] == [1, 1, 1]
    assert [leaves[f"blk.0.attn_{letter}.q_cache"].scale for letter in "kv"] == [2, 3]


def test_stacked_experts_keep_their_codes_and_share_the_widest_input_scale(tmp_path, caplog):
    names = (f"model.layers.0.block_sparse_moe.experts.{n}.w2.q_input" for n in range(4))
    extra = dict(zip(names, map(static, (1, 4, 2, 3)), strict=True))
    leaves = quantized_and_renamed(write("mixtral", tmp_path), lambda n: ".experts." in n, extra)
    assert leaves["blk.0.ffn_down_exps.weight"].planes["scale"].shape == (4, 72, 1)
    assert leaves["blk.0.ffn_down_exps.q_input"].scale == 4
    assert "each stack takes its largest" in caplog.text


@pytest.fixture
def ernie(tmp_path, monkeypatch):
    """The folder that the example of a new family writes."""
    assert "ernie4_5" not in FAMILIES
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FAMILIES, "ernie4_5", None)  # so that the example's is taken out again
    exec("\n".join(examples(ROOT / "docs/families.md")), {})
    return tmp_path / "tiny-ernie"


def test_a_plain_function_is_a_family(ernie):
    expected = stl.load(ernie).fingerprint()
    FAMILIES["ernie4_5"] = FAMILIES["ernie4_5"].translate
    assert stl.load(ernie).fingerprint() == expected


def test_a_new_family_is_written_back(ernie):
    dataset = stl.quantize(ernie, "fp8-weight")
    write_compressed_tensors(dataset, "out")
    assert json.loads((ernie.parent / "out/config.json").read_text())["model_type"] == "ernie4_5"
    assert error(reference_logits("out", TOKENS), stl.LLM(dataset).logits(TOKENS)) < 1e-4


def test_a_new_family_is_read_from_gguf(ernie):
    options = {
        "context_length": 131072,
        "embedding_length": 64,
        "feed_forward_length": 96,
        "block_count": 2,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    metadata = {f"ernie4_5.{key}": value for key, value in options.items()}
    metadata["general.architecture"] = "ernie4_5"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.ERNIE4_5, 2)
    tensors = {
        names.get_name(name, [".weight"]): stl.PrimitiveTensor(tensor)
        for name, tensor in safetensors.torch.load_file(ernie / "model.safetensors").items()
    }
    got = stl.LLM(read_model(metadata, tensors, ernie)).logits(TOKENS)
    assert got.equal(stl.LLM(ernie).logits(TOKENS))
