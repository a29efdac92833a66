"""On a CPU, a block's decode is one dispatch, and several steps are queued at once."""

import re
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
from tests.helpers.common import TINY_LLAMA, random_tokens


def test_a_block_takes_one_dispatch_or_two(fp8_bundle):
    flags = Bundle(fp8_bundle).manifest.target_flags
    text = run_compiler(fp8_bundle / "model.mlir", "--compile-to=stream", *flags).stdout
    entry = re.search(r"public @decode_bs1\$async.*?util\.return", text, re.S)[0]
    assert entry.count("stream.cmd.dispatch") <= 2 * TINY_LLAMA["num_hidden_layers"] + 2
    assert entry.count("stream.cmd.copy") <= 2  # both of the logits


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
