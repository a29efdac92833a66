"""Layers with a window give their old pages back."""

from dataclasses import replace

import pytest
import torch

import sharktank_like as stl
from sharktank_like.bundle.folder import Bundle
from sharktank_like.models.decoder import Model
from sharktank_like.runtime import generation
from tests.helpers.common import error, random_tokens, reference_logits
from tests.helpers.families import write

LONG = {"max_position_embeddings": 4096}


def page_counts(llm, monkeypatch):
    """Of each cache that it makes."""
    seen, engine = [], llm._engine
    new, grow = engine.new_cache, engine.grow_cache
    monkeypatch.setattr(engine, "new_cache", lambda n: seen.append(n) or new(n))
    monkeypatch.setattr(engine, "grow_cache", lambda old, n: seen.append(n) or grow(old, n))
    return seen


@pytest.mark.parametrize(("name", "pool"), [("mistral", "cache"), ("ministral", "window_cache")])
def test_the_cache_stops_growing(name, pool, tmp_path, monkeypatch):
    folder, tokens = write(name, tmp_path, **LONG), random_tokens(2100)
    model = Model.of(stl.load(folder))
    llm = stl.LLM(replace(model, decoder=replace(model.decoder, window_cache=True)).to_dataset())
    seen, expected = page_counts(llm, monkeypatch), reference_logits(folder, tokens)
    assert error(llm.logits(tokens), expected) < 1e-4
    monkeypatch.setattr(generation, "NEW_TOKENS_AT_FIRST", 0)
    new = llm.generate(tokens, max_new_tokens=40, ignore_eos=True)
    best = reference_logits(folder, tokens + new)[len(tokens) - 1 : -1].argmax(-1)
    assert best.equal(torch.tensor(new))
    assert max(counts[pool] for counts in seen) == 19  # for one call of 512 tokens, and the window


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_released_family_keeps_its_arguments_unless_asked(is_asked, tmp_path):
    source = write("ministral", tmp_path / "source")
    stl.export_bundle(source, tmp_path / "out", window_cache=is_asked)
    ports = Bundle(tmp_path / "out").manifest.stages[0].entries["decode_bs1"].arguments
    more = ["window_page_ids", "cache", "window_cache"] if is_asked else ["cache"]
    assert [port.name for port in ports[3:]] == ["page_ids", *more]
