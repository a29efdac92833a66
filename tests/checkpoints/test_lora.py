"""Merged adapters, against what PEFT computes without merging."""

import shutil

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import errors

import sharktank_like as stl
from sharktank_like.checkpoints.hf.modules import load_hub_module
from sharktank_like.models.decoder import Model
from sharktank_like.types.planes import Plane
from tests.helpers import families, gguf_files, hub_models
from tests.helpers.adapters import edited_adapter, logits_of, write_adapter
from tests.helpers.common import (
    TEXT,
    error,
    random_tokens,
    randomize,
    reference_model,
    slow_but,
    write_tokenizer,
)

TOKENS = random_tokens(12)
UP = "base_model.model.model.layers.0.mlp.up_proj"
TIED = {"tie_word_embeddings": True}
ENDS = ["embed_tokens", "lm_head"]


def distance(source, adapted, tokens=TOKENS, **keywords):
    return error(stl.LLM(source, **keywords).logits(tokens), logits_of(adapted, tokens))


def assert_merges(base, adapter, adapted):
    assert distance(base, adapted, lora=adapter) < 1e-4
    assert distance(base, adapted) > 1e-2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A Llama's folder, its adapter's, and PEFT's model."""
    base, adapter = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("adapter")
    model = families.write_with_model("llama", base)
    write_tokenizer(base, 301)
    return base, adapter, write_adapter(model, adapter, base)


CASES = {
    "patterns": (
        {},
        {
            "rank_pattern": {"layers.1.mlp.up_proj": 7, "[qk]_proj": 2, "roj": 9},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 11, "q_proj": 0.5},
        },
    ),
    "rslora": ({}, {"use_rslora": True, "rank_pattern": {"v_proj": 8}}),
    "dora": ({}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", *ENDS]}),
    "some layers": ({}, {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "mica": ({}, {"init_lora_weights": "mica"}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal", "r": 4}),
    "biases": ({"attention_bias": True}, {"bias": "all", "target_modules": ["q_proj"]}),
    "lora_bias": ({"attention_bias": True}, {"lora_bias": True}),
    "saved modules": ({}, {"modules_to_save": ["norm", *ENDS]}),
    "tokens": ({}, {"trainable_token_indices": TOKENS[:3]}),
    "tied, tokens": (TIED, {"trainable_token_indices": {"embed_tokens": TOKENS[:3]}}),
    "tied, embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, both": (TIED, {"target_modules": ENDS}),
    "tied, saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"]}),
    "tied, kept so": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved and kept so": (
        TIED,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}
STAY_TIED = ("tied, tokens", "tied, kept so", "tied, saved and kept so")


@pytest.mark.parametrize(
    "case", slow_but(["patterns", "rslora", "dora", "saved modules", "tied, embedding"], CASES)
)
def test_options(case, tmp_path):
    config, options = CASES[case]
    model = families.write_with_model("llama", tmp_path / "base", **config)
    assert_merges(
        tmp_path / "base", tmp_path / "a", write_adapter(model, tmp_path / "a", **options)
    )
    theta = stl.load(tmp_path / "base", lora=tmp_path / "a").root_theta
    assert ("output.weight" not in theta) == (case in STAY_TIED)


RUN_BY_TRANSFORMERS = [name for name in families.VARIANTS if "," not in name]


@pytest.mark.parametrize("name", slow_but(["gpt2", "falcon"], RUN_BY_TRANSFORMERS))
def test_every_linear_layer_of_a_family(name, tmp_path):
    model = families.write_with_model(name, tmp_path / "base")
    layers, linear = dict(model.named_modules()), (torch.nn.Linear, transformers.Conv1D)
    targets = "|".join(name for name, layer in layers.items() if type(layer) in linear)
    use_dora = not any(name.endswith("experts") for name in layers)  # PEFT has none for stacks
    adapted = write_adapter(model, tmp_path / "a", use_dora=use_dora, target_modules=f"({targets})")
    assert_merges(tmp_path / "base", tmp_path / "a", adapted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["down_proj", "gate.weight"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
        (
            "llama4_text",
            {
                "target_modules": ["q_proj"],
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
                "rank_pattern": {"gate_up_proj": 2},
            },
        ),
    ],
)
def test_stacks_of_experts(name, options, tmp_path):
    model = families.write_with_model(name, tmp_path / "base")
    assert_merges(
        tmp_path / "base", tmp_path / "a", write_adapter(model, tmp_path / "a", **options)
    )


def test_experts_as_modules_of_their_own(tmp_path):
    """As transformers 4 had them. One expert of one block is adapted."""
    base = families.write("mixtral", tmp_path / "base")
    a, b, module = torch.randn(2, 72), torch.randn(100, 2), "model.layers.1.block_sparse_moe"
    state = {f"{module}.experts.2.w3.lora_{x}.weight": t for x, t in {"A": a, "B": b}.items()}
    torch.save(state, tmp_path / "adapter_model.bin")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 3}')
    name = "blk.1.ffn_up_exps.weight"
    expected = stl.load(base).root_theta.tensor(name).dequantize().clone()
    expected[2] += 1.5 * b @ a
    assert error(stl.load(base, lora=tmp_path).root_theta.tensor(name).as_torch(), expected) < 1e-6


@pytest.mark.parametrize("tied", slow_but([True], [False, True]))
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ENDS}, {"target_modules": ENDS}])
def test_a_larger_vocabulary_and_its_tokenizer(tied, options, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "a"
    model = families.write_with_model("llama", base, tie_word_embeddings=tied)
    write_tokenizer(base, 301)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    model.resize_token_embeddings(304, mean_resizing=False)
    adapted = write_adapter(model, adapter, base, **options)
    tokenizer.save_pretrained(adapter)
    merged = Model.of(stl.load(adapter))
    assert distance(merged.to_dataset(), adapted, [*TOKENS, 303, 5]) < 1e-4
    assert merged.tokenizer.encode(TEXT + "<|end|>") == tokenizer.encode(TEXT + "<|end|>")
    assert merged.end_tokens == (1, tokenizer.eos_token_id)
    assert merged.source_config["vocab_size"] == 304


@pytest.mark.parametrize("name", slow_but(["mistral"], ["mistral", "gpt2", "falcon", "mixtral"]))
def test_a_gguf_base(name, tmp_path):
    model = gguf_files.write_family(name, tmp_path / "base")
    # No family can state GPT-2's config, so its names come from the adapter's base.
    adapted = write_adapter(model, tmp_path / "a", tmp_path / "base" if name == "gpt2" else None)
    assert_merges(tmp_path / "base/model.gguf", tmp_path / "a", adapted)


def test_a_gguf_base_takes_names_from_the_adapters_base(tmp_path):
    """Its weights alone look like Llama's, but InternLM2 has Q, K and V in one module."""
    base, adapter = tmp_path / "base", tmp_path / "a"
    gguf_files.write_family("internlm2", base)
    adapter.mkdir()
    module, a, b = "model.layers.0.attention.wqkv", torch.randn(8, 72), torch.randn(120, 8) / 50
    state = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    safetensors.torch.save_file(state, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text("{}")
    with pytest.raises(stl.InputError, match=r"(?s)wqkv.weight is not part.*put its config\.json"):
        stl.load(base / "model.gguf", lora=adapter)
    shutil.copy(base / "config.json", adapter)
    got = stl.LLM(base / "model.gguf", lora=adapter).logits(TOKENS)
    weights = safetensors.torch.load_file(base / "model.safetensors")
    weights[f"{module}.weight"] = weights[f"{module}.weight"] + b @ a
    safetensors.torch.save_file(weights, base / "merged")
    (base / "merged").replace(base / "model.safetensors")
    assert error(got, stl.LLM(base).logits(TOKENS)) < 1e-4


def test_a_dataset_and_a_torch_file_as_bases(pair, tmp_path):
    base, adapter, adapted = pair
    dataset = stl.load(base)
    dataset.save(tmp_path / "base.irpa")
    torch.save(safetensors.torch.load_file(base / "model.safetensors"), tmp_path / "base.pt")
    shutil.copy(base / "config.json", tmp_path)
    for source in (dataset, tmp_path / "base.irpa", tmp_path / "base.pt"):
        assert_merges(source, adapter, adapted)


def test_a_quantized_base_is_decoded(pair, tmp_path, caplog):
    base = pair[0]
    quantized = stl.quantize(base, "fp8", exclude=["attn_*", "ffn_gate", "ffn_up"])
    model = reference_model(base)
    for number, layer in enumerate(model.model.layers):
        weight = quantized.root_theta.tensor("blk", number, "ffn_down", "weight")
        layer.mlp.down_proj.weight.data = weight.dequantize()
    assert distance(quantized, write_adapter(model, tmp_path), lora=tmp_path) < 1e-4
    assert "2 quantized tensors, such as blk.0.ffn_down.weight, are decoded" in caplog.text
    quantized.properties["quantization_scheme"] = "awq"
    with pytest.raises(stl.InputError, match="channels were rescaled"):
        stl.load(quantized, lora=tmp_path)


@pytest.mark.slow
def test_adapters_merge_in_turn(pair, tmp_path):
    base, first, _ = pair
    model = peft.PeftModel.from_pretrained(reference_model(base), first).merge_and_unload()
    adapted = write_adapter(model, tmp_path, use_dora=True)
    assert distance(base, adapted, lora=[first, tmp_path]) < 1e-4
    assert distance(first, adapted, lora=tmp_path) < 1e-4


def test_no_weight_is_read_until_it_is_needed(pair):
    base, adapter, _ = pair
    reads = []

    def counted(leaf):
        def load():
            reads.append(leaf.name)
            return leaf.as_torch().bfloat16()

        return stl.PrimitiveTensor(Plane(leaf.shape, torch.bfloat16, load))

    merged = stl.load(stl.load(base).transform(counted), lora=adapter)
    assert reads == []
    assert merged.root_theta.tensor("blk.1.attn_k.weight").as_torch().dtype == torch.bfloat16
    assert reads == ["blk.1.attn_k.weight"]


@pytest.mark.parametrize("file", ["", "adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_a_source(file, pair, tmp_path):
    base, adapter, adapted = pair
    folder = edited_adapter(adapter, tmp_path / "tuned")
    shutil.copy(base / "config.json", folder)
    dataset = stl.load(folder / file)
    assert distance(dataset, adapted) < 1e-4
    assert dataset.properties["model_name"] == f"{base.name} + tuned"


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_and_its_base_on_the_hub(has_config, pair, tmp_path, monkeypatch):
    base, adapter, adapted = pair
    tuned = edited_adapter(adapter, tmp_path / "remote", {"base_model_name_or_path": "a/base"})
    if has_config:
        shutil.copy(base / "config.json", tuned)
    remotes = {"a/base": base, "a/tuned": tuned}

    def snapshot(name, allow_patterns):
        (local := tmp_path / name).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in remotes[name].glob(pattern):
                if not (local / path.name).exists():
                    shutil.copy(path, local)
        return local

    def download(name, file):
        if not (remotes[name] / file).exists():
            raise errors.EntryNotFoundError(file)
        return snapshot(name, [file]) / file

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert distance("a/tuned", adapted) < 1e-4
    assert distance(base, adapted, lora="a/tuned") < 1e-4
    with pytest.raises(stl.InputError, match=r"no model of that name with .*adapter_config\.json"):
        stl.load(base, lora="a/base")


def putting(name, tensor):
    return lambda state: state.update({name: tensor})


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, None, "peft_type = 'IA3' is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "init_lora_weights = .* altered base"),
        ({"layer_replication": [[0, 2], [1, 2]]}, None, "layer_replication = "),
        ({"alora_invocation_tokens": [3]}, None, "alora_invocation_tokens = "),
        ({"a_later_option": True}, None, "a_later_option = True is not supported"),
        ({"r": 4}, None, "give it the rank 4"),
        ({"lora_alpha": "16"}, None, "lora_alpha should be float"),
        ({"lora_alpha": float("nan")}, None, "should be finite"),
        ({"rank_pattern": {"(": 3}}, None, "not a regular expression"),
        ({"use_dora": True}, None, "lora_magnitude_vector is missing"),
        ({"base_model_name_or_path": None}, None, "has no base_model_name_or_path.*--lora"),
        ({"base_model_name_or_path": "/no/such/base"}, None, "/no/such/base, is not here"),
        ({"base_model_name_or_path": "a/b", "revision": "v2"}, None, "the revision 'v2' of a/b"),
        ({}, lambda state: state.pop(f"{UP}.lora_B.weight"), "up_proj.lora_B is missing"),
        ({}, lambda state: state.clear(), "holds no tensors"),
        ({}, putting(f"{UP}.lora_magnitude_vector", torch.ones(100)), "does not call for"),
        ({}, putting(f"{UP}.lora_E", torch.ones(3)), "up_proj.lora_E is not part"),
        ({}, putting(f"{UP}.base_layer.bias", torch.ones(100)), "up_proj.bias is not part"),
        ({}, putting(f"{UP}.lora_A.weight", torch.ones(3, 9)), r"is \[100, 9\] in the adapter"),
        ({}, putting(f"{UP}.lora_A.weight", torch.ones(3, 72) / 0), "lora_A.* NaN or infinite"),
        ({}, putting("base_model.model.score.weight", torch.ones(2, 72)), "score.weight is not"),
        ({}, putting("model.norm.weight", torch.ones(9)), r"norm.weight.* shape \[9\], not \[72"),
        ({}, putting("model.embed_tokens.weight", torch.ones(9, 72)), r"output.weight has the sh"),
    ],
)
def test_what_cannot_be_merged_is_refused(config, tensors, message, pair, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(edited_adapter(pair[1], tmp_path / "a", config, tensors)).fingerprint()


def test_what_is_no_adapter_is_refused(pair, tmp_path):
    base, adapter, _ = pair
    with pytest.raises(stl.InputError, match=r"has no adapter_config\.json"):
        stl.load(base, lora=base)
    with pytest.raises(stl.InputError, match="lora should be a path"):
        stl.load(base, lora=3)
    chained = edited_adapter(adapter, tmp_path / "a", {"base_model_name_or_path": str(adapter)})
    with pytest.raises(stl.InputError, match="is an adapter too"):
        stl.load(chained)


MODULE_CASES = {
    "bert": {"use_dora": True, "target_modules": ["query", "dense", "word_embeddings"]},
    "distilbert": {"target_modules": ["q_lin", "word_embeddings"], "bias": "all"},
    "resnet": {"target_modules": ["convolution"], "modules_to_save": ["classifier.1"]},
    "vit": {"lora_bias": True, "modules_to_save": ["classifier"]},
    "t5": {"target_modules": ["q", "wi", "lm_head"], "use_rslora": True},
    "whisper": {"target_modules": ["fc1", "k_proj"], "lora_bias": True},
}


def assert_module_merges(base, adapter, adapted):
    found = load_hub_module(base, lora=adapter)
    with torch.no_grad():
        assert error(found.module(**found.kwargs)[0], adapted(**found.kwargs).logits) < 1e-5
    return found


@pytest.mark.parametrize("name", slow_but(["bert"], MODULE_CASES))
def test_a_torch_module(name, tmp_path):
    model = randomize(hub_models.write(name, tmp_path / "base"))
    model.save_pretrained(tmp_path / "base")
    adapted = write_adapter(model, tmp_path / "a", **MODULE_CASES[name])
    found = assert_module_merges(tmp_path / "base", tmp_path / "a", adapted)
    plain = load_hub_module(tmp_path / "base").module
    assert error(plain(**found.kwargs)[0], found.module(**found.kwargs)[0]) > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("words", [99, 103])
def test_a_torch_module_gets_the_head_that_was_trained(words, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "a"
    hub_models.write("distilbert", base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    model.resize_token_embeddings(words, mean_resizing=False)
    adapted = write_adapter(model, adapter, base, task_type="SEQ_CLS", target_modules=["v_lin"])
    assert assert_module_merges(base, adapter, adapted).vocabulary_size == words
    lacking = edited_adapter(
        adapter, tmp_path / "b", tensors=lambda state: state.pop("base_model.model.classifier.bias")
    )
    with pytest.raises(stl.InputError, match=r"classifier\.bias is missing"):
        load_hub_module(lacking)
