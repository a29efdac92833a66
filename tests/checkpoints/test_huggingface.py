import json

import pytest
import torch

import sharktank_like as stl
from sharktank_like.support.tokenizer import Tokenizer
from tests.helpers.common import edited_copy, error, random_tokens, reference_logits, write_llama
from tests.helpers.llamas import LINEAR_ROPE, VARIANTS

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("variant", VARIANTS)
def test_eager_logits_match_transformers(variant, tmp_path):
    folder, tokens = write_llama(tmp_path, **VARIANTS[variant]), random_tokens(64)
    assert error(stl.LLM(folder).logits(tokens), reference_logits(folder, tokens)) < 1e-4


def test_an_older_config_means_the_same(tmp_path):
    folder, tokens = write_llama(tmp_path, rope_parameters=LINEAR_ROPE), random_tokens(64)
    expected = reference_logits(folder, tokens)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    config |= {"rope_theta": 10000, "rope_scaling": {"type": "linear", "factor": 4}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-16")
    assert error(stl.LLM(folder).logits(tokens), expected) < 1e-4


def test_a_chat_template_cannot_reach_python(llama):
    tokenizer = Tokenizer(Tokenizer.from_folder(llama).definition, "{{ ''.__class__.__mro__ }}")
    with pytest.raises(stl.InputError, match="chat template failed"):
        tokenizer.encode_chat([], reply=True)


def test_a_tied_head_that_is_stored_too(llama, tmp_path, caplog):
    def repeat_the_embedding(state):
        state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()

    tied = {"tie_word_embeddings": True}
    same = stl.load(edited_copy(llama, tmp_path / "same", tied, repeat_the_embedding))
    assert "output" not in same.root_theta
    assert "output" in stl.load(edited_copy(llama, tmp_path / "other", tied)).root_theta
    assert "the stored head differs" in caplog.text


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        (None, lambda state: state.pop(Q_PROJ), f"{Q_PROJ} (blk.1.attn_q.weight) is missing"),
        (
            None,
            lambda state: state.pop("lm_head.weight"),
            "lm_head.weight (output.weight) is missing",
        ),
        (None, lambda s: s.update({Q_PROJ: s[Q_PROJ][1:]}), "has the shape [71, 72], not [72, 72]"),
        (None, lambda s: s.update({Q_PROJ: s[Q_PROJ].char()}), "with no scales"),
        (
            None,
            lambda state: state[Q_PROJ][3].fill_(torch.nan),
            f"{Q_PROJ} (blk.1.attn_q.weight) holds NaN",
        ),
        (None, lambda state: state["model.norm.weight"].fill_(torch.inf), "model.norm.weight"),
        ({"num_hidden_layers": 2}, None, "2.input_layernorm.weight is not part of this model"),
        ({"mlp_bias": False}, None, "(and likewise in 2 more blocks)"),
        ({"model_type": "mamba"}, None, "model_type = 'mamba' is not supported"),
        ({"hidden_act": "mish"}, None, "hidden_act = 'mish' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, None, "rope_type = 'longrope' is not"),
        ({"rope_scaling": {"type": "linear"}}, None, "lacks rope_scaling.factor"),
        (
            {"partial_rotary_factor": 0.5, "rope_parameters": LINEAR_ROPE},
            None,
            "partial_rotary_factor = 0.5 is not",
        ),
        ({"quantization_config": {"quant_method": "hqq"}}, None, "hqq"),
        ({"num_key_value_heads": 4}, None, "6 attention heads cannot share 4 KV heads"),
        ({"hidden_size": "wide"}, None, "hidden_size = 'wide'"),
    ],
)
def test_a_bad_checkpoint_is_named(llama, tmp_path, command, config, tensors, message):
    source, output = edited_copy(llama, tmp_path / "bad", config, tensors), tmp_path / "out.irpa"
    output.write_text("earlier")
    outcome = command("quantize", source, "-o", output)
    assert outcome.status == 2
    assert message in outcome.err
    assert output.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad", "out.irpa"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "truncated: it ends inside model.norm.weight"),
        (lambda data: data[:100], "truncated inside its header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_named(llama, tmp_path, damage, message):
    path = edited_copy(llama, tmp_path / "bad") / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(stl.InputError, match=message):
        stl.load(path.parent)


def test_a_missing_or_stray_shard_is_named(tmp_path):
    folder = write_llama(tmp_path, shard_size="200KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(stl.InputError, match=f"{shard.name} is missing"):
        stl.load(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(stl.InputError, match="outside its folder"):
        stl.load(folder)
