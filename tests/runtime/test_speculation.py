"""Drafts change how many calls an answer takes, and nothing else."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch

import sharktank_like as stl
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.drafters import NgramDrafter
from sharktank_like.runtime.generation import generate
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.pages import PagedCache
from sharktank_like.runtime.request import Request
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.scheduler import Scheduler
from sharktank_like.runtime.speculation import Speculation, Speculator
from tests.helpers.blocks import dataset_of
from tests.helpers.common import apart, compiled, random_tokens, reference_logits, reference_model
from tests.helpers.serving import serving

LONG = {"max_new_tokens": 90, "ignore_eos": True, "details": True}


class Oracle:
    """Drafts from a known sequence, with every so many tokens wrong."""

    def __init__(self, tokens, period):
        self.tokens = [t + (n % period == 0) for n, t in enumerate(tokens)]

    def draft(self, request, count):
        return [t % 97 for t in self.tokens[len(request.tokens) :][:count]]

    def forget(self, request):
        pass

    def speculator(self, engine, most_running):
        return Speculator(self)


def logprobs(engine, request, speculation=None):
    return [delta.logprob for _, delta in generate(engine, [request], None, speculation)]


def test_greedy_text_is_that_of_transformers(llama, float_bundle, fp8_bundle):
    prompt = random_tokens(20)
    options = {"max_new_tokens": 90, "do_sample": False, "eos_token_id": None}
    expected = reference_model(llama).generate(torch.tensor([prompt]), **options)[0, 20:].tolist()
    runs = {
        how: stl.LLM(float_bundle, speculate=how).generate(prompt, **LONG)
        for how in (fp8_bundle, float_bundle, "ngram")
    }
    assert all(run.tokens == expected for run in runs.values())
    assert 0 < runs[fp8_bundle].accepted_tokens < runs[fp8_bundle].drafted_tokens
    assert runs[float_bundle].accepted_tokens == runs[float_bundle].drafted_tokens > 60


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, seed=3, frequency_penalty=0.5)])
def test_not_a_bit_changes(float_bundle, fp8_bundle, sampling):
    engine = open_engine(float_bundle, Placement())
    plain, drafted = (Request(random_tokens(31), 100, sampling, top_logprobs=2) for _ in range(2))
    speculation = Speculation(fp8_bundle, engine, Placement())
    assert logprobs(engine, drafted, speculation) == logprobs(engine, plain)
    assert drafted.accepted


def test_samples_follow_the_models_distribution(llama, float_bundle, fp8_bundle):
    """Of the third token, which is the first that a drafted row gives."""
    prompt, draws, sampling = random_tokens(5), 400, {"temperature": 0.3, "top_k": 2}

    def chances(tokens):
        values, ids = reference_logits(llama, tokens)[-1].topk(2)
        return zip(ids.tolist(), (values / 0.3).softmax(0).tolist(), strict=True)

    expected = {(): 1.0}
    for _ in range(3):
        expected = {(*s, t): p * q for s, p in expected.items() for t, q in chances([*prompt, *s])}
    llm, options = stl.LLM(float_bundle, speculate=fp8_bundle), LONG | {"max_new_tokens": 3}
    runs = [llm.generate(prompt, seed=seed, **sampling, **options) for seed in range(draws)]
    counts = Counter(tuple(run.tokens) for run in runs)
    assert counts.keys() <= expected.keys() and 0 < sum(r.accepted_tokens for r in runs) < draws
    chi_squared = sum((counts[s] - p * draws) ** 2 / (p * draws) for s, p in expected.items())
    assert chi_squared < 24.3  # with 7 degrees of freedom, once in 1000


def test_windows_take_back_wrong_drafts():
    engine = open_engine(dataset_of("window and shared keys"), Placement())
    plain, drafted = (Request(random_tokens(20), 70) for _ in range(2))
    list(generate(engine, [plain]))
    list(generate(engine, [drafted], None, Oracle(plain.tokens, 7)))
    assert drafted.tokens == plain.tokens and 0 < drafted.accepted < drafted.drafted


def test_it_backs_off_while_drafts_miss(float_bundle):
    engine, plain = open_engine(float_bundle, Placement()), Request([5], 150)
    list(generate(engine, [plain]))
    list(generate(engine, [missing := Request([5], 150)], None, Oracle(plain.tokens, 1)))
    assert missing.tokens == plain.tokens and 0 < missing.drafted <= 3 * 10


def test_ngrams_propose_what_followed_last_time():
    drafter, request = NgramDrafter(), Request([1, 2, 3, 4, 5, 1, 2, 3, 6, 7, 8, 1, 2], 9)
    assert drafter.draft(request, 3) == []
    request.tokens.append(3)
    assert drafter.draft(request, 3) == [6, 7, 8]
    assert drafter.draft(Request([9, 4, 5, 4, 5, 4], 9), 5) == [5, 4, 5, 4, 5]


def test_an_end_inside_a_draft_ends_the_answer(float_bundle):
    engine, whole = open_engine(float_bundle, Placement()), Request([5], 20)
    list(generate(engine, [whole]))
    speculation = Speculation(float_bundle, engine, Placement())
    for end in whole.new_tokens:
        list(generate(engine, [cut := Request([5], 20, end_tokens=[end])], None, speculation))
        assert cut.new_tokens == whole.new_tokens[: whole.new_tokens.index(end) + 1]


def test_a_crowd_on_few_pages(float_bundle, fp8_bundle):
    engine = open_engine(float_bundle, Placement())
    cache, plain = PagedCache(engine, {"cache": 5}, {"cache": 5}), stl.LLM(float_bundle)
    speculation = Speculation(fp8_bundle, engine, Placement())
    scheduler = Scheduler(engine, cache, 4, speculation, is_serving=True)
    requests = [Request(random_tokens(count, count), 161 - count) for count in (3, 30, 60, 9)]
    for request in requests:
        scheduler.add(request)
    while not scheduler.is_idle:
        list(scheduler.step())
    assert scheduler.preemptions and all(request.accepted for request in requests)
    assert not cache.pools["cache"].users
    for request in requests:
        prompt, count = request.tokens[: request.prompt_length], request.max_new_tokens
        assert request.new_tokens == plain.generate(prompt, max_new_tokens=count, ignore_eos=True)


def test_the_command_and_the_server(float_bundle, fp8_bundle, command):
    words = "generate", float_bundle, "--prompt", "It was", "--max-new-tokens", 12
    expected = command(*words).out
    assert command(*words, "--speculate", fp8_bundle).out == expected
    with serving(float_bundle, speculate=str(fp8_bundle)) as served:
        assert served.complete().choices[0].text + "\n" == expected
        assert served.metric("drafted_tokens_total") >= served.metric("accepted_tokens_total") > 0


def test_what_cannot_speculate_says_why(llama, float_bundle, fp8_bundle, tmp_path):
    other = shutil.copytree(fp8_bundle, tmp_path / "other")
    definition = json.loads((other / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(definition))
    for model, how, message in (
        (fp8_bundle, "ngram", "--bs-decode 1,4,8"),
        (dataset_of("state and latent"), "ngram", "recurrent layers"),
        (float_bundle, "ngrams", "ngrams is neither"),
        (float_bundle, llama, "is neither"),
        (float_bundle, other, "another vocabulary"),
        (float_bundle, True, "speculate"),
    ):
        with pytest.raises(stl.InputError, match=message):
            stl.LLM(model, speculate=how)
    engine = open_engine(float_bundle, Placement())
    engine.limits = replace(engine.limits, mixes_tokens=True)
    with pytest.raises(stl.InputError, match="scale per tensor"):
        Speculation("ngram", engine, Placement())


@pytest.mark.slow
def test_a_gpus_rows_see_the_keys_of_the_rows_before(vulkan, one_block, tmp_path):
    bundle = compiled(one_block, tmp_path, target="vulkan", bs_decode=(1, 4))
    script = """
import sys, sharktank_like as stl
options = {"max_new_tokens": 12, "ignore_eos": True, "details": True}
plain, drafted = (stl.LLM(sys.argv[1], speculate=how) for how in (None, sys.argv[1]))
plain, drafted = plain.generate([5, 6], **options), drafted.generate([5, 6], **options)
print(plain.tokens == drafted.tokens, drafted.accepted_tokens)
"""
    assert apart("-c", script, bundle).split() == ["True", "8"]
