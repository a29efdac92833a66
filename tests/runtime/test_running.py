"""The calling convention and generation, eager and compiled, without quantization."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import sharktank_like as stl
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.sampling import Sampling
from tests.helpers.common import (
    edited_copy,
    error,
    random_tokens,
    reference_logits,
    reference_model,
)

STRIDE, PAGE_COUNT = 32, 12
TOKENS = random_tokens(70)


@pytest.fixture(scope="module", params=["eager", "compiled"])
def source(request, llama):
    return llama if request.param == "eager" else request.getfixturevalue("float_bundle")


@pytest.fixture(scope="module")
def engine(source):
    return open_engine(source, Placement())


@pytest.fixture(scope="module")
def llm(source):
    return stl.LLM(source)


@pytest.fixture(scope="module")
def expected(llama):
    return reference_logits(llama, TOKENS)


def nan_cache(engine):
    """A cache, and a numpy view of it."""
    cache = engine.new_cache(PAGE_COUNT)
    if isinstance(cache, dict):
        view = cache["cache"].numpy()
    else:
        view = cache[0][0].map().asarray(cache[0][0].shape, np.dtype("f"))
    view.fill(np.nan)
    return cache, view


def run(engine, cache, kind, spans, batch_size=1):
    return engine.run(Call.of(kind, spans, batch_size, STRIDE), cache).logits[:, 0]


@pytest.mark.parametrize("length", [1, STRIDE - 1, STRIDE, STRIDE + 1])
def test_prefill_then_decode_on_shuffled_pages(engine, expected, length):
    (cache, _), pages = nan_cache(engine), [7, 2]
    logits = run(engine, cache, "prefill", [Span(TOKENS[:length], 0, pages)])
    assert error(logits[0], expected[length - 1]) < 1e-5
    for position in range(length, length + 3):
        logits = run(engine, cache, "decode", [Span([TOKENS[position]], position, pages)])
        assert error(logits[0], expected[position]) < 1e-5


@pytest.mark.parametrize("cut", [STRIDE, 13])
def test_prefill_in_two_chunks_equals_prefill_in_one(engine, expected, cut):
    (cache, _), pages = nan_cache(engine), [3, 9, 1]
    run(engine, cache, "prefill", [Span(TOKENS[:cut], 0, pages)])
    assert (
        error(run(engine, cache, "prefill", [Span(TOKENS[cut:], cut, pages)])[0], expected[-1])
        < 1e-5
    )


def test_one_live_row_of_four_touches_only_its_pages(engine, expected):
    cache, view = nan_cache(engine)
    assert (
        error(run(engine, cache, "prefill", [Span(TOKENS[:40], 0, [5, 3])], 4)[0], expected[39])
        < 1e-5
    )
    assert (
        error(run(engine, cache, "decode", [Span([TOKENS[40]], 40, [5, 3])], 4)[0], expected[40])
        < 1e-5
    )
    touched = {page for page in range(1, PAGE_COUNT) if not np.isnan(view[page]).all()}
    assert touched == {3, 5}


def test_neighbours_and_padding_do_not_matter(engine, expected):
    spans = [Span(random_tokens(66, seed=1), 0, [1, 2, 3]), Span(TOKENS[:5], 0, [4])]
    call = Call.of("prefill", spans, 4, STRIDE)
    call.tokens[1, 5:] = 77
    assert error(engine.run(call, nan_cache(engine)[0]).logits[1, 0], expected[4]) < 1e-5


def test_a_per_tensor_scale_leaves_padding_out(llama):
    engine = open_engine(stl.quantize(llama, "fp8-tensor"), Placement())
    calls = [Call.of("prefill", [Span(TOKENS[:2], 0, [1])], 1, STRIDE) for _ in range(2)]
    calls[1].tokens[0, 2:] = random_tokens(30, seed=1)
    assert np.array_equal(*(engine.run(call, engine.new_cache(2)).logits for call in calls))


def test_logits(llm, expected):
    logits = llm.logits(TOKENS)
    assert logits.dtype == torch.float32
    assert error(logits, expected) < 1e-5


def test_a_long_prompt_is_fed_in_chunks(llm, expected, monkeypatch):
    whole = llm.generate([TOKENS, TOKENS[:3]], max_new_tokens=4)
    monkeypatch.setattr("sharktank_like.runtime.generation.TOKENS_PER_CALL", 32)
    monkeypatch.setattr(llm._engine, "limits", replace(llm._engine.limits, tokens_per_prefill=32))
    assert error(llm.logits(TOKENS), expected) < 1e-5
    assert llm.generate([TOKENS, TOKENS[:3]], max_new_tokens=4) == whole


def test_greedy_generation_matches_transformers(llm, llama):
    model, tokenizer = reference_model(llama), transformers.AutoTokenizer.from_pretrained(llama)
    prompt = tokenizer.encode("It was")
    theirs = model.generate(
        torch.tensor([prompt]), max_new_tokens=40, do_sample=False, eos_token_id=None
    )
    theirs = theirs[0, len(prompt) :].tolist()
    assert llm.generate(prompt, max_new_tokens=40, ignore_eos=True) == theirs
    text = llm.generate("It was", max_new_tokens=40, ignore_eos=True)
    assert text == tokenizer.decode(theirs, skip_special_tokens=True)
    assert "".join(llm.stream("It was", max_new_tokens=40, ignore_eos=True)) == text


def test_a_batch_gives_what_its_prompts_give_alone(llm):
    prompts = [random_tokens(length, seed=length) for length in (3, 40, 1, 33, 8, 20)]
    together = llm.generate(prompts, max_new_tokens=6)
    assert together == [llm.generate(prompt, max_new_tokens=6) for prompt in prompts]
    assert llm.generate([]) == []
    assert llm.generate("It", max_new_tokens=0) == ""


def test_generation_stops_at_the_end_token(llama, tmp_path):
    free = stl.LLM(llama).generate(TOKENS[:4], ignore_eos=True)
    assert len(free) == 64
    folder = edited_copy(llama, tmp_path / "m")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": [{free[5]}, 300]}}')
    assert stl.LLM(folder).generate(TOKENS[:4]) == free[: free.index(free[5])]


def test_generation_stops_at_the_context_and_says_so(llm, caplog):
    assert len(llm.generate(random_tokens(158), ignore_eos=True)) == 3
    assert "room for only 3 new tokens" in caplog.text


def test_a_seed_makes_sampling_repeatable(llm):
    draws = [
        llm.generate(TOKENS[:4], temperature=1, seed=seed, max_new_tokens=8) for seed in (1, 1, 2)
    ]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0.5}, [0, 1, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, shares):
    sampling, logits = Sampling(seed=0, **options), np.log([0.1, 0.6, 0.3], dtype="f")
    generator = sampling.generator(0)
    counts = np.bincount([sampling.pick(logits, generator) for _ in range(4000)], minlength=3)
    assert counts / 4000 == pytest.approx(shares, abs=0.025)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (random_tokens(161), {}, "161 tokens, which is past the context length of 160"),
        ("", {}, "the prompt is empty"),
        ([5, 301], {}, "token 301 is outside the vocabulary"),
        ([5, -1], {}, "token -1 is outside the vocabulary"),
        ("It", {"top_p": 0.5}, "needs a temperature"),
        ("It", {"max_new_tokens": -1}, "0 or more"),
        ([5], {"chat": True}, "applies to text"),
    ],
)
def test_bad_requests_are_named(llm, prompt, options, message):
    with pytest.raises(stl.InputError, match=message):
        llm.generate(prompt, **options)
