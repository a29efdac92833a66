"""Unusual configs and tensors that transformers loads, and adapters."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers

import sharktank_like as stl
from sharktank_like.checkpoints.hf.folder import translate
from sharktank_like.models.families.settings import Settings
from tests.helpers import families
from tests.helpers.common import edited_copy, error, random_tokens, reference_logits

TOKENS = random_tokens(24)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 4.0, "high_freq_factor": 1.0}
FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
WINDOW_ON = {"use_sliding_window": True}
BASE = "someone/base"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else families.write(name, root / name)


def distance(folder):
    return error(stl.LLM(folder).logits(TOKENS), reference_logits(folder, TOKENS))


def rope(usual, **options):
    return {"rope_parameters": usual | options}


@pytest.mark.parametrize(
    ("family", "config", "told"),
    [
        ("qwen3", rope(YARN, attn_factor=0.87), "rope_parameters.attn_factor = 0.87 is not used"),
        ("qwen3", rope(YARN, beta_fast=0, beta_slow=0, mscale=0, mscale_all_dim=2), "all_dim = 2"),
        ("qwen3", rope(YARN, truncate=None, original_max_position_embeddings=40.0), None),
        ("qwen3", {"rope_scaling": YARN | {"type": "yarn"}}, "rope_scaling comes first"),
        ("qwen2", rope({"mrope_section": [2, 4]}), "mrope_section = [2, 4] is not used"),
        ("qwen2", WINDOW_ON | {"sliding_window": 0, "layer_types": ["attention"] * 2}, None),
        ("qwen2", WINDOW_ON | FIRST_SLIDES | {"layer_types": None, "max_window_layers": -1}, None),
        ("llama", rope(LLAMA3), None),
        ("llama", rope({"factor": 4.0}), "factor = 4.0 is not used"),
        ("llama", {"sliding_window": 5}, "sliding_window = 5 is not used"),
        ("llama", FIRST_SLIDES, "layer_types = ['sliding_attention', 'full_attention'] is not"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved = True is not used"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5 is not used"),
        ("falcon", rope({"partial_rotary_factor": 0.5}), "partial_rotary_factor = 0.5 is not used"),
        ("falcon", {"num_ln_in_parallel_attn": 0}, "num_ln_in_parallel_attn = 0 is not used"),
        ("mixtral", FIRST_SLIDES, "all layers attend alike"),
        ("qwen3_moe", {"num_experts": 4, "num_local_experts": 5}, None),
        ("bloom", {"seq_length": 2048.0, "slow_but_exact": True, "pretraining_tp": 0}, None),
        ("llama4_text", {"no_rope_layers": [1, 0, 1], "attn_scale": 0.0}, "only for the 2 layers"),
    ],
)
def test_an_unusual_option_means_the_same(family, config, told, written, tmp_path, caplog):
    assert distance(edited_copy(written(family), tmp_path / "hf", config)) < 1e-4
    ours = [record.getMessage() for record in caplog.records if record.name == "sharktank_like"]
    assert any(told in message for message in ours) if told else not ours


def test_cross_attention_is_left_out(tmp_path, caplog):
    assert distance(families.write("gpt2", tmp_path, add_cross_attention=True)) < 1e-4
    assert "add_cross_attention = True is not used" in caplog.text


@pytest.mark.parametrize(
    "family",
    ["llama", *(n for n in families.VARIANTS if "," not in n and n not in families.MULTIMODAL)],
)
def test_every_option_has_the_default_of_transformers(family, caplog):
    # The defaults of these two make no model that runs.
    lacking = {"deepseek_v2": {"num_experts_per_tok": 6}, "glm4_moe": {"head_dim": 128}}
    needed = lacking.get(family, {})
    config = transformers.AutoConfig.for_model(family, **needed)
    spelled_out = json.loads(config.to_json_string(False))
    expected = translate(Settings(spelled_out, "config.json")).decoder
    assert not caplog.text
    assert translate(Settings({"model_type": family, **needed}, "config.json")).decoder == expected
    assert "lacks vocab_size; taking the default" in caplog.text


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("gemma", "use_bidirectional_attention", True),
        ("gemma2", "hidden_activation", "mish"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "rope_parameters.chunked_attention", {}),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "per_layer_config.1.sliding_window", 5),
        ("phi3", "rope_parameters.rope_type", "linear"),
        ("olmo2", "per_layer_config", {"1": {"rms_norm_eps": 0.5}}),
        ("olmo3", "layer_types", ["chunked_attention"] * 32),
        ("granite", "rope_parameters.rope_type", "longrope"),
        ("smollm3", "is_causal", False),
        ("gpt_neox", "head_dim", 8),
        ("mistral3", "text_config.model_type", "mistral4"),
        ("qwen2_moe", "hidden_act", "relu2"),
        ("glm4_moe", "scoring_func", "softmax"),
        ("gpt_oss", "layer_types", ["linear_attention"] * 36),
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("kimi_k2", "topk_method", "greedy"),
        ("qwen3_next", "attn_output_gate", False),
        ("qwen3_5", "text_config.output_gate_type", "sigmoid"),
        ("qwen3_5_moe", "text_config.is_causal", False),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(family, option, value):
    config = value
    for key in reversed(option.split(".")):
        config = {key: config}
    with pytest.raises(stl.InputError, match=f": {re.escape(option)} = .* is not supported"):
        translate(Settings({"model_type": family, "head_dim": 64, **config}, "config.json"))


def other_values(key, value):
    if isinstance(value, bool):
        return [not value, None]
    if isinstance(value, int | float) and not key.endswith(("_size", "_dim", "_heads", "_rank")):
        return [value + 1]
    return [True, 2] if value is None else []


FOREIGN_OPTIONS = [
    {"sliding_window": 5},
    {"layer_types": FIRST_SLIDES["layer_types"]},
    {"attention_chunk_size": 7},
    {"partial_rotary_factor": 0.5},
    {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    {"attn_logit_softcapping": 1.0},
    {"final_logit_softcapping": 2.0},
    {"hidden_act": "relu"},
    {"head_dim": 8},
]
_NAMES = [name for name in families.VARIANTS if "," not in name and name not in families.MULTIMODAL]


@pytest.mark.slow
@pytest.mark.parametrize("family", _NAMES[_NAMES.index("gemma") :])
@torch.no_grad()
def test_a_changed_option_is_followed_or_refused(family, tmp_path):
    path, followed = families.write(family, tmp_path) / "config.json", 0
    config = json.loads(path.read_text())
    changes = [{key: other} for key in config for other in other_values(key, config[key])]
    for change in (*changes, *FOREIGN_OPTIONS):
        path.write_text(json.dumps(config | change))
        try:
            got = stl.LLM(tmp_path).logits(TOKENS)
        except stl.InputError:
            continue
        try:
            kind = transformers.AutoModelForCausalLM
            model = kind.from_pretrained(tmp_path, attn_implementation="eager")
            expected = model(torch.tensor([TOKENS])).logits[0]
        except Exception:  # it refuses configs in many ways
            continue
        assert error(got, expected) < 1e-4, change
        followed += 1
    assert followed >= 10


def test_the_config_may_name_the_weights(written, tmp_path):
    folder = edited_copy(
        written("llama"), tmp_path / "hf", {"transformers_weights": "b.safetensors"}
    )
    state = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file({n: 2 * t for n, t in state.items()}, folder / "b.safetensors")
    assert distance(folder) < 1e-4
    outside = {"transformers_weights": "../hf/b.safetensors"}
    with pytest.raises(stl.InputError, match="a safetensors file of this folder"):
        stl.load(edited_copy(folder, tmp_path / "outside", outside))


def renamed(change):
    return lambda state: state.update({change(name): state.pop(name) for name in list(state)})


def adding(*names):
    return lambda state: state.update({name: torch.ones(2, 2) for name in names})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.model.{name}",
        lambda name: name.replace("layers.0.", "layers.0._checkpoint_wrapped_module._orig_mod."),
    ],
)
def test_wrappers_are_taken_out_of_names(wrap, written, tmp_path, caplog):
    expected = stl.load(written("llama")).fingerprint()
    folder = edited_copy(written("llama"), tmp_path / "hf", tensors=renamed(wrap))
    assert stl.load(folder).fingerprint() == expected
    assert "saved inside a wrapper" in caplog.text
    torch.save(
        safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()
    assert stl.load(folder).fingerprint() == expected
    assert stl.load(folder / "pytorch_model.bin").fingerprint() == expected


def test_a_torch_file_must_be_causal_too(written, tmp_path):
    folder = edited_copy(written("llama"), tmp_path / "hf", {"is_causal": False})
    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "state.pt")
    with pytest.raises(stl.InputError, match="is_causal = False"):
        stl.load(folder / "state.pt")


def test_value_heads_and_buffers_are_passed_over(written, tmp_path, caplog):
    extras = adding("v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.cos_cached")
    assert distance(edited_copy(written("llama"), tmp_path / "hf", tensors=extras)) < 1e-4
    assert "2 tensors are not used" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", "is not part of this model"),
        ("model.layers.0.self_attn.q_norm.weight", "is not part of this model"),
        ("model.layers.2.mlp.up_proj.weight", "is not part of this model"),
        ("lm_head.bias", "is not part of this model"),
        ("module.lm_head.weight", "holds lm_head.weight twice"),
        ("model.layers.0.mlp.up_proj.lora_A.default.weight", "LoRA adapter that is not merged"),
    ],
)
def test_a_tensor_that_would_make_another_model_is_refused(name, message, written, tmp_path):
    with pytest.raises(stl.InputError, match=message) as caught:
        stl.load(edited_copy(written("llama"), tmp_path / "hf", tensors=adding(name)))
    assert name in str(caught.value)


def write_adapter(folder):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": BASE}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    state = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(2, 72)}
    safetensors.torch.save_file(state, folder / "adapter_model.safetensors")
    torch.save(state, folder / "adapter_model.bin")
    return folder


@pytest.mark.parametrize("weights", ["model.safetensors", "other.safetensors"])
def test_an_adapter_beside_weights_is_told_of(weights, written, tmp_path, caplog):
    folder = write_adapter(edited_copy(written("llama"), tmp_path / "hf"))
    (folder / "model.safetensors").rename(folder / weights)
    assert stl.load(folder).fingerprint() == stl.load(written("llama")).fingerprint()
    assert f"a LoRA adapter for {BASE}, which is NOT applied" in caplog.text
    (folder / "adapter_config.json").write_text("{")
    stl.load(folder)
    assert "a PEFT adapter for an unknown model" in caplog.text
