"""Every feature of the decoder, in one model: quantized, sharded, compiled and validated."""

import shutil

import huggingface_hub
import pytest
import torch
import transformers

import sharktank_like as stl
from sharktank_like.checkpoints.tokenizers.tokenizer_files import read_tokenizer
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE, Norm, Rotary
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.ops.attention import Temperature
from tests.helpers.common import ROOT, TEXT, error, random_tokens, reference_logits
from tests.helpers.families import random_theta, write_with_model

GPT2 = "openai-community/gpt2"
# Blocks and ranks have equal sizes, so that they share kernels and compile sooner.
HEADS, EXPERT, LAYER_NORM = (6, 2, 12), FeedForward(24), Norm(centred=True)
EVERY_FEATURE = Decoder(
    vocabulary_size=96,
    width=40,
    context_length=64,
    blocks=(
        Block(
            Attention(*HEADS, rotary=None, scale=0.5, window=11, slopes=alibi_slopes(6)),
            FeedForward(48, "gelu_tanh", gated=False),
            LAYER_NORM,
            "from_norm",
        ),
        Block(
            Attention(*HEADS, Rotary(width=6, magnitude=1.3), qk_norm=Norm(), chunk=13),
            MoE(EXPERT, 4, 2, "sigmoid", weighs_inputs=True, shared=FeedForward(48)),
            residual="parallel",
        ),
        Block(
            Attention(*HEADS, rotary=None, temperature=Temperature(0.4, 7)),
            MoE(EXPERT, 4, 2, "softmax_of_all"),
            residual="parallel_one_norm",
        ),
        Block(Attention(*HEADS), MoE(EXPERT, 4, 2, "softmax_of_chosen")),
    ),
    norm=LAYER_NORM,
    learned_positions=True,
    embedding_norm=True,
)


@pytest.fixture(scope="module")
def dataset():
    return Model(EVERY_FEATURE, random_theta(EVERY_FEATURE.nodes())).to_dataset()


@pytest.mark.slow
def test_every_feature_in_fp8_on_two_devices(dataset, tmp_path):
    fp8 = stl.quantize(dataset, "fp8")
    block = fp8.root_theta("blk", 1)
    assert block.tensor("ffn_up_exps.weight").planes["scale"].shape == (4, 24, 1)
    assert isinstance(block.tensor("ffn_gate_inp.weight"), stl.PrimitiveTensor)
    assert stl.build(fp8, tmp_path / "out", tensor_parallelism_size=2).passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "kernels"),
    [("gfx942", "triton"), ("sm_90", "triton"), ("gfx950", "portable"), ("sm_89", "portable")],
)
def test_every_feature_compiles_for_a_gpu_and_validates(dataset, target, kernels, tmp_path):
    assert stl.build(dataset, tmp_path / "out", target=target, gpu_kernels=kernels).passed
    assert target.encode() in (tmp_path / "out/model.vmfb").read_bytes()


@pytest.mark.slow
def test_compiled_experts_match_transformers(tmp_path):
    model, tokens = write_with_model("llama4_text", tmp_path / "in"), random_tokens(70)
    stl.build(tmp_path / "in", tmp_path / "out", scheme="none", kv_cache_dtype="float32")
    expected = model(torch.tensor([tokens])).logits[0].detach()
    assert error(stl.LLM(tmp_path / "out").logits(tokens), expected) < 1e-4


@pytest.mark.slow
def test_gpt2s_older_tokenizer_files(tmp_path):
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(huggingface_hub.hf_hub_download(GPT2, name), tmp_path)
    text = (ROOT / "docs/families.md").read_text(encoding="utf-8") + TEXT + "<|endoftext|>"
    expected = transformers.AutoTokenizer.from_pretrained(GPT2).encode(text)
    assert read_tokenizer(tmp_path).encode(text) == expected


@pytest.mark.slow
def test_the_published_gpt2(tmp_path, command):
    tokens = transformers.AutoTokenizer.from_pretrained(GPT2).encode(TEXT * 4)
    assert error(stl.LLM(GPT2).logits(tokens), reference_logits(GPT2, tokens)) < 1e-4
    outcome = command("build", GPT2, "-o", tmp_path / "out")
    assert outcome.status == 0
    assert "Passed" in outcome.out
