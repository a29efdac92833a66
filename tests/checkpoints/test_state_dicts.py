import base64
import shutil

import pytest
import safetensors.torch
import torch

import sharktank_like as stl
from sharktank_like.checkpoints.quantized.modules import read_modules
from sharktank_like.checkpoints.quantized.tinygemm import tinygemm
from sharktank_like.models.decoder import Model
from tests.helpers.common import FIXTURES, error, random_tokens, reference_logits, write_llama
from tests.helpers.quantized import SMALL_LLAMA
from tests.helpers.state_dicts import (
    SHARED_NAMES,
    TORCHTUNE,
    as_int4,
    renamed,
    saved,
    tiled,
)

SIZES = SMALL_LLAMA | {
    "vocab_size": 98,
    "num_hidden_layers": 2,
    "intermediate_size": 224,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
META = SHARED_NAMES | {
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
    "mlp": "feed_forward",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
TOKENS = random_tokens(24)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("hf"), **SIZES)


def with_fused_attention(state):
    for name in [name for name in state if ".wq." in name]:
        parts = [state.pop(name.replace("wq", f"w{letter}")) for letter in "qkv"]
        state[name.replace("wq", "wqkv")] = torch.cat(parts)
    return state


DIALECTS = {
    "meta": lambda folder: renamed(folder, META) | {"rope.freqs": torch.ones(8)},
    "torchtune": lambda folder: renamed(folder, TORCHTUNE),
    "gpt-fast": lambda folder: with_fused_attention(renamed(folder, META)),
    "transformers": lambda folder: safetensors.torch.load_file(folder / "model.safetensors"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_float_weights_match_transformers(dialect, source, tmp_path):
    path = saved(DIALECTS[dialect](source), tmp_path, vocab_size=98)
    assert error(stl.LLM(path).logits(TOKENS), reference_logits(source, TOKENS)) < 1e-4


@pytest.mark.parametrize("inner_tiles", [2, 4, 8])
def test_int4_decodes_as_torchao_does(inner_tiles):
    made = torch.load(FIXTURES / "torchao/expected.pt")
    stored = {
        "weight": tiled(made["codes"], inner_tiles),
        "scales_and_zeros": made["scales_and_zeros"],
    }
    tensors = {f"layer.{key}": stl.PrimitiveTensor(tensor) for key, tensor in stored.items()}
    weight = read_modules(tensors, tinygemm({}), "")["layer.weight"]
    assert weight.dequantize().equal(made["decoded"])


@pytest.mark.parametrize(("dialect", "group"), [("meta", 32), ("torchtune", 256), ("gpt-fast", 64)])
def test_int4_is_untiled_and_trimmed(dialect, group, tmp_path):
    source = write_llama(tmp_path / "hf", **SIZES | {"vocab_size": 104})
    packed, floats = as_int4(DIALECTS[dialect](source), group)
    ours, expected = (
        stl.load(saved(state, tmp_path / name)).root_theta.flatten()
        for name, state in (("int4", packed), ("floats", floats))
    )
    assert ours["blk.1.attn_k.weight"].layout.group == group
    assert all(ours[name].dequantize().equal(leaf.dequantize()) for name, leaf in expected.items())


def test_int4_without_its_scales_is_one_short_message(tmp_path, command):
    state = renamed(write_llama(tmp_path / "hf", **SIZES | {"vocab_size": 104}), TORCHTUNE)
    packed = {name: t for name, t in as_int4(state)[0].items() if "q_proj.scales" not in name}
    outcome = command("inspect", saved(packed, tmp_path / "int4"))
    assert outcome.status == 2
    assert outcome.err.splitlines()[1:] == [
        "  layers.0.attn.q_proj is packed int4 but has no scales_and_zeros "
        "(and likewise in 1 more blocks)"
    ]


@pytest.mark.parametrize("table_axis", [0, 1], ids=["llama 3", "llama 2"])
def test_a_folder_of_parts_loads_like_one_file(table_axis, source, tmp_path):
    state = renamed(source, META)
    axes = {"tok_embeddings": table_axis, "wo": 1, "w2": 1}
    for number in range(2):
        part = {
            name: t.chunk(2, axes.get(name.split(".")[-2], 0))[number] if t.dim() == 2 else t
            for name, t in state.items()
        }
        saved(part, tmp_path / "parts", f"consolidated.0{number}.pth")
    assert (
        stl.load(tmp_path / "parts").fingerprint() == stl.load(saved(state, tmp_path)).fingerprint()
    )
    (tmp_path / "parts/consolidated.00.pth").unlink()
    with pytest.raises(stl.InputError, match=r"consolidated\.00\.pth is missing"):
        stl.load(tmp_path / "parts/consolidated.01.pth")


def test_llama_3_has_scaled_rope_and_a_tiktoken_file(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    source = write_llama(tmp_path, **SIZES, rope_parameters=rope, max_position_embeddings=131072)
    path = saved(renamed(source, META), tmp_path / "meta", rope_theta=5e5, use_scaled_rope=True)
    ranks = (f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate((b"!", b"a", b"a!")))
    (tmp_path / "meta/tokenizer.model").write_text("".join(ranks))
    model = Model.of(stl.load(path))
    assert model.decoder == Model.of(stl.load(source)).decoder
    assert model.tokenizer.encode("a!<|eot_id|>") == [3, 1, 0, 12]
    assert model.end_tokens == (4, 11, 12)


def test_the_config_may_be_elsewhere(source, tmp_path, command):
    path = tmp_path / "model.pt"
    torch.save(renamed(source, TORCHTUNE), path)
    assert "name one with --config" in command("inspect", path).err
    config = ("--config", source / "config.json")
    assert stl.load(path, config=source).fingerprint() == stl.load(source).fingerprint()
    listed = command("inspect", path, *config).out  # a model is named after its folder
    assert listed.replace(tmp_path.name, source.name) == command("inspect", source).out
    prompt = ("--tokens", "3,4", "--max-new-tokens", "3")
    assert command("generate", path, *config, *prompt) == command("generate", source, *prompt)
    assert command("quantize", path, *config, "-o", tmp_path / "m.irpa").status == 0
    assert "would overwrite" in command("quantize", path, *config, "-o", path).err
    assert command("export", path, *config, "-o", tmp_path / "out").status == 0
    assert stl.load(tmp_path / "out/dataset.irpa").fingerprint() == stl.load(source).fingerprint()
    assert "--config is only for a torch file" in command("inspect", source, *config).err
    assert "--config is only for a torch file" in command("inspect", tmp_path / "out", *config).err


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_layers": 3}, r"layers\.2\.attention\.wq\.weight .* is missing"),
        ({"multiple_of": 256}, r"w1\.weight .* has the shape \[224, 64\], not \[256, 64\]"),
        ({"moe_args": {}}, "moe_args"),
    ],
)
def test_params_that_do_not_fit_are_named(params, message, source, tmp_path):
    with pytest.raises(stl.InputError, match=message):
        stl.load(saved(renamed(source, META), tmp_path, **params))


def test_a_pickle_that_holds_code_is_not_run(tmp_path):
    class Copier:
        def __reduce__(self):
            return shutil.copy, (tmp_path / "params.json", tmp_path / "copied")

    with pytest.raises(stl.InputError, match="could run code"):
        stl.load(saved({"weight": Copier()}, tmp_path))
    assert not (tmp_path / "copied").exists()
