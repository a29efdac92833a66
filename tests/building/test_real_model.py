"""SmolLM2-135M-Instruct, from the hub."""

import pytest
import transformers

import sharktank_like as stl
from benchmarks.write_gguf import write_gguf
from sharktank_like.checkpoints.hf.hub import download
from sharktank_like.models.decoder import Model
from tests.helpers.common import SMOLLM, TEXT, compiled, error, reference_logits, validate


def test_two_blocks_in_fp8_validate_and_stay_near_transformers(tmp_path):
    """Real weights have outliers that random ones lack."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=2)
    theirs.save_pretrained(tmp_path / "m")
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT)
    expected = reference_logits(tmp_path / "m", tokens)
    assert error(stl.LLM(tmp_path / "m").logits(tokens), expected) < 1e-4
    assert stl.build(tmp_path / "m", tmp_path / "out", prompt=tokens).passed
    assert error(stl.LLM(tmp_path / "out").logits(tokens), expected) < 0.1


@pytest.mark.slow
def test_eager_logits_match_transformers():
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT * 20)
    assert error(stl.LLM(SMOLLM).logits(tokens), reference_logits(SMOLLM, tokens)) < 1e-4


@pytest.mark.slow
def test_its_gguf_has_the_same_tokenizer(tmp_path):
    write_gguf(download(SMOLLM), tmp_path / "m.gguf")
    text = TEXT + "def f(x):\n\t\treturn x**2   # I'll pay $12,345.67 🙂<|im_end|>\n\n"
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(text)
    assert Model.of(stl.load(tmp_path / "m.gguf")).tokenizer.encode(text) == expected


@pytest.mark.slow
def test_the_demo(tmp_path, command):
    outcome = command("build", SMOLLM, "-o", tmp_path / "out")
    assert outcome.status == 0
    assert "Paris" in outcome.out
    assert validate(tmp_path / "out", prompt="\n" * 3 + TEXT * 10).passed


@pytest.mark.slow
@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (3, 1), (2, 2)])
def test_sharded_builds_validate(tmp_path, tensor, pipeline):
    sizes = {"tensor_parallelism_size": tensor, "pipeline_parallelism_size": pipeline}
    assert stl.build(SMOLLM, tmp_path / "out", **sizes).passed


@pytest.mark.slow
def test_unquantized_shards_give_the_unsharded_logits(tmp_path):
    sizes = {"tensor_parallelism_size": 2, "pipeline_parallelism_size": 2, "exact": True}
    bundle = compiled(SMOLLM, tmp_path / "out", kv_cache_dtype="float32", skip_decode=True, **sizes)
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT * 2)
    assert error(stl.LLM(bundle).logits(tokens), stl.LLM(SMOLLM).logits(tokens)) < 1e-4
