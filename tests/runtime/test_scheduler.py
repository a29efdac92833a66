"""Requests that join, leave, share prefixes and run out of pages, with each kind of pool."""

import random
from dataclasses import replace

import pytest

import sharktank_like as stl
from sharktank_like.building import bundles
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.generation import generate
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.pages import PagedCache
from sharktank_like.runtime.request import Request
from sharktank_like.runtime.scheduler import Scheduler
from tests.helpers.blocks import dataset_of
from tests.helpers.common import compiled, random_tokens

DEFAULT_SIZES = bundles.CPU_BATCH_SIZES
SOURCES = ["llama", "fp8_bundle", "state and latent", "window and shared keys"]


def open_source(request, name):
    source = dataset_of(name) if " " in name else request.getfixturevalue(name)
    engine = open_engine(source, Placement())
    engine.limits = replace(engine.limits, tokens_per_prefill=32)
    return engine


def scheduler_with(engine, pages, most_running=4):
    sizes = dict.fromkeys(engine.limits.pools, pages)
    return Scheduler(engine, PagedCache(engine, sizes, sizes), most_running, is_serving=True)


def run_crowd(engine, tolerance):
    chance, scheduler = random.Random(0), scheduler_with(engine, 6)
    prompts = [random_tokens(chance.choice([3, 33, 64, 90]), n % 2) for n in range(12)]
    counts = [chance.randint(1, 40) for _ in prompts]
    requests = [Request(list(p), n, top_logprobs=0) for p, n in zip(prompts, counts, strict=True)]
    later, logprobs = list(requests), {request: [] for request in requests}
    while later or not scheduler.is_idle:
        if later and chance.random() < 0.3:
            scheduler.add(later.pop())
        for request, delta in list(scheduler.step()):
            logprobs[request].append(delta.logprob.value)
            if request is requests[5]:
                scheduler.remove(request)

    assert scheduler.preemptions and any(request.reused for request in requests)
    for pool in scheduler.cache.pools.values():
        assert not pool.users and sorted([*pool.free, *pool.idle]) == list(range(1, 7))
    assert len(requests[5].new_tokens) == 1
    for prompt, request in zip(prompts, requests, strict=True):
        alone = Request(list(prompt), len(request.new_tokens), top_logprobs=0)
        expected = [delta.logprob.value for _, delta in generate(engine, [alone])]
        assert request.tokens == alone.tokens
        assert logprobs[request] == pytest.approx(expected, rel=0, abs=tolerance)


@pytest.mark.parametrize("name", SOURCES)
def test_each_gets_what_it_gets_alone(request, name):
    run_crowd(open_source(request, name), 0 if name.endswith("bundle") else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
@pytest.mark.parametrize("name", SOURCES[2:])
def test_compiled_batches_do_not_change_a_bit(name, scheme, tmp_path):
    bundle = compiled(dataset_of(name), tmp_path, scheme, bs_decode=(1, 4), bs_prefill=(1, 2))
    run_crowd(open_engine(bundle, Placement()), 0)


def test_a_long_prompt_does_not_hold_up_the_others(request):
    scheduler = scheduler_with(open_source(request, "llama"), 9)
    short, long = Request([5], 20), Request(random_tokens(128), 1)
    scheduler.add(short)
    scheduler.add(long)
    order = [own for _ in range(5) for own, _ in scheduler.step()]
    assert order == [short] * 5 + [long]


@pytest.mark.parametrize("name", [SOURCES[0], *SOURCES[2:]])
def test_a_known_prefix_is_not_computed_again(request, name, monkeypatch):
    engine, fed = open_source(request, name), []
    scheduler, run = scheduler_with(engine, 9), engine.run
    monkeypatch.setattr(
        engine, "run", lambda c, *a, **k: fed.extend(c.new_tokens) or run(c, *a, **k)
    )
    for tail in (5, 6):
        scheduler.add(Request([*random_tokens(70), tail], 1))
    while not scheduler.is_idle:
        list(scheduler.step())
    assert sum(fed) == 71 + 7


@pytest.mark.slow
def test_the_default_build_has_batches(one_block, tmp_path, monkeypatch):
    monkeypatch.setattr(bundles, "CPU_BATCH_SIZES", DEFAULT_SIZES)
    assert stl.build(one_block, tmp_path).passed
    assert Bundle(tmp_path).manifest.batch_sizes("decode") == (1, 4, 8)
