"""On a CPU, a step of decode is few dispatches, recorded once, and several are queued."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from sharktank_like.bundle.folder import Bundle
from sharktank_like.export.compiler import run_compiler
from sharktank_like.runtime import scheduler
from sharktank_like.runtime.calls import Call, Span
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.generation import generate
from sharktank_like.runtime.llm import open_engine
from sharktank_like.runtime.request import Request
from sharktank_like.support.errors import InputError
from tests.helpers.common import TINY_LLAMA, error, random_tokens, reference_logits


def lowered(folder, phase, entry):
    flags = Bundle(folder).manifest.target_flags
    (mlir, *_) = sorted(folder.glob("*.mlir"))
    text = run_compiler(mlir, f"--compile-to={phase}", *flags).stdout
    return re.search(rf"public @{entry}\$async.*?util\.return", text, re.S)[0]


def test_a_block_takes_one_dispatch_or_two(fp8_bundle):
    entry = lowered(fp8_bundle, "stream", "decode_bs1")
    assert entry.count("stream.cmd.dispatch") <= 2 * TINY_LLAMA["num_hidden_layers"] + 2
    assert not re.search(r"stream.cmd.copy .*<external>\S+ ->", entry)  # as of the cache
    assert entry.count("stream.cmd.copy") <= 2  # both of the logits


@pytest.mark.parametrize("name", ["fp8_bundle", "sharded_bundle"])
def test_a_step_submits_one_list_of_commands_that_is_already_recorded(request, name):
    entry = lowered(request.getfixturevalue(name), "hal", "decode_bs1")
    assert re.findall(r"hal.device.queue.(?:execute|copy|fill)[\w.]*", entry) == [
        "hal.device.queue.execute.indirect"
    ]
    assert "hal.command_buffer.create" not in entry


def test_recorded_commands_follow_the_sizes_of_table_and_cache(float_bundle, llama):
    engine, tokens = open_engine(float_bundle, Placement()), random_tokens(70)
    for pages in ([1, 2, 3], [40, 7, 23]):
        cache, logits = engine.new_cache(max(pages) + 1), []
        for position, token in enumerate(tokens):
            spans = [Span([], 0, []), Span([token], position, pages)]
            logits.append(engine.run(Call.of("decode", spans, 4, 32), cache).logits[1, 0])
        assert error(np.stack(logits), reference_logits(llama, tokens)) < 1e-5


def test_a_cache_of_another_shape_is_refused(float_bundle, fp8_bundle):
    engine, other = (open_engine(bundle, Placement()) for bundle in (float_bundle, fp8_bundle))
    with pytest.raises(InputError, match="mismatch"):
        engine.run(Call.of("decode", [Span([5], 0, [1])], 1, 32), other.new_cache(2))


@pytest.mark.parametrize("policy", [os.SCHED_OTHER, os.SCHED_BATCH])
def test_a_thread_keeps_its_scheduling_policy(float_bundle, policy):
    def run():
        os.sched_setscheduler(0, policy, os.sched_param(0))
        list(generate(open_engine(float_bundle, Placement()), [Request([5], 9)]))
        return os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run).result() == policy


@pytest.mark.parametrize("placement", [Placement("local-sync"), Placement(threads=7)])
def test_any_number_of_workers_gives_the_same_bits(float_bundle, placement):
    def logits(engine):
        cache = engine.new_cache(13)
        for position, token in enumerate(random_tokens(90)):
            spans = [Span([token + n], position, range(1 + 3 * n, 4 + 3 * n)) for n in range(3)]
            yield engine.run(Call.of("decode", spans, 4, 32), cache).logits[:3]

    engines = (open_engine(float_bundle, own) for own in (placement, Placement(threads=2)))
    assert all(map(np.array_equal, *map(logits, engines)))


def test_steps_that_run_ahead_give_the_same_tokens(float_bundle, monkeypatch):
    engine, steps = open_engine(float_bundle, Placement()), []
    run = engine.run
    monkeypatch.setattr(engine, "run", lambda c, *a, **k: steps.append(c.steps) or run(c, *a, **k))
    monkeypatch.setattr(scheduler, "_SECONDS_AHEAD", 1000)

    def answers(ends):
        requests = [Request(random_tokens(n), 161 - n, end_tokens=ends) for n in (3, 30, 61)]
        list(generate(engine, requests))
        return [request.tokens for request in requests]

    whole = answers(())
    cut = answers(ends := [whole[0][14]])
    assert max(steps) == 8 and len(cut[0]) <= 15
    steps.clear()
    engine.limits = replace(engine.limits, runs_ahead=False)
    assert (answers(()), answers(ends), max(steps)) == (whole, cut, 1)
