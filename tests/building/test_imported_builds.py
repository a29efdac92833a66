"""Imported models stay packed all the way into a bundle."""

import pytest

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.bundle.folder import Bundle
from tests.helpers.common import FIXTURES, exported, write_llama
from tests.helpers.quantized import SMALL_LLAMA, preset, random_blocks, write_compressed
from tests.helpers.state_dicts import TORCHTUNE, as_int4, renamed, saved

# Large enough that padding rows to a kernel's panels does not decide the size.
WIDE = SMALL_LLAMA | {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
UNBIASED = {"attention_bias": False, "mlp_bias": False}


def gguf_of(**kinds):
    def write(folder):
        def encode(name, values):
            kind = kinds.get(name.split(".")[-2], kinds["token_embd"])
            return kind, random_blocks(kind, values.shape)

        write_gguf(write_llama(folder / "hf", **WIDE), folder / "m.gguf", encode)
        return folder / "m.gguf"

    return write


def mixed_compressed_tensors(folder):
    groups = {
        "tiles": preset("FP8_BLOCK", ["re:.*(gate|up)_proj"]),
        "static": preset("FP8", ["re:.*[qkv]_proj"]),
        "int8": preset("W8A8", ["re:.*o_proj"]),
        "int4": preset("W4A16_ASYM", ["re:.*down_proj"]),
    }
    cache = {"num_bits": 8, "type": "float", "strategy": "attn_head"}
    source = write_llama(folder / "hf", **WIDE)
    return write_compressed(source, folder / "mixed", groups, kv_cache_scheme=cache)


def torchtune_int4(folder):
    sizes = WIDE | UNBIASED | {"num_attention_heads": 16, "tie_word_embeddings": False}
    state, _ = as_int4(renamed(write_llama(folder / "hf", **sizes), TORCHTUNE))
    return saved(state, folder / "int4", dim=256, n_heads=16, n_layers=1, hidden_dim=512)


WRITERS = {
    "k-quants": gguf_of(
        token_embd="Q6_K",
        attn_q="Q2_K",
        attn_k="Q2_K",
        attn_output="Q3_K",
        ffn_gate="Q4_K",
        ffn_up="Q4_K",
        ffn_down="Q5_K",
    ),
    "plain blocks": gguf_of(
        token_embd="Q4_0", attn_output="Q4_1", ffn_gate="Q5_0", ffn_up="Q5_1", ffn_down="Q8_0"
    ),
    "compressed-tensors": mixed_compressed_tensors,
    "torchtune": torchtune_int4,
}
STORED = ["gptq_4", "gptq_4_act_order", "gptq_3", "gptq_8", "awq", "modelopt", "quark"]


def source_of(name, folder):
    return WRITERS[name](folder) if name in WRITERS else FIXTURES / name


def slow_kernels(folder):
    return [(k.op, k.drawback) for k in Bundle(folder).manifest.kernels if k.drawback]


@pytest.mark.parametrize("name", WRITERS)
def test_a_bundle_is_hardly_larger_than_its_checkpoint(name, tmp_path):
    source = source_of(name, tmp_path)
    exported(source, tmp_path / "out")
    stored = source / "model.safetensors" if source.is_dir() else source
    size = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.irpa"))
    assert size <= 1.15 * min(stored.stat().st_size, stl.load(source).nbytes)
    assert slow_kernels(tmp_path / "out") == []


@pytest.mark.parametrize("name", STORED)
def test_every_format_shards_onto_the_vector_kernels(name, tmp_path):
    exported(FIXTURES / name, tmp_path, tensor_parallelism_size=2)
    assert slow_kernels(tmp_path) == []


@pytest.mark.parametrize(
    "name",
    [
        "gptq_4_act_order",
        *(pytest.param(name, marks=pytest.mark.slow) for name in WRITERS),
    ],
)
def test_two_shards_validate(name, tmp_path):
    report = stl.build(source_of(name, tmp_path), tmp_path / "out", tensor_parallelism_size=2)
    assert report.passed
    assert slow_kernels(tmp_path / "out") == []
