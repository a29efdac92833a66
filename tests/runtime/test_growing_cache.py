"""The cache takes memory as sequences need it."""

import itertools

import pytest

import sharktank_like as stl
from sharktank_like.runtime import generation, memory
from tests.helpers.common import edited_copy, random_tokens

PROMPTS = [random_tokens(length, seed=length) for length in (3, 31, 1, 33, 8)]


@pytest.fixture(scope="module", params=["llama", "float_bundle", "sharded_bundle"])
def llm(request):
    return stl.LLM(request.getfixturevalue(request.param))


@pytest.fixture
def growths(llm, monkeypatch):
    """The page counts that the cache has grown to."""
    counts, grow = [], llm._engine.grow_cache

    def counting(cache, page_counts):
        counts.append(page_counts["cache"])
        return grow(cache, page_counts)

    monkeypatch.setattr(llm._engine, "grow_cache", counting)
    return counts


def test_growing_does_not_change_the_tokens(llm, growths, monkeypatch):
    expected = llm.generate(PROMPTS, max_new_tokens=70, ignore_eos=True)
    assert growths == []
    monkeypatch.setattr(generation, "NEW_TOKENS_AT_FIRST", 0)
    assert llm.generate(PROMPTS, max_new_tokens=70, ignore_eos=True) == expected
    assert growths


def test_it_doubles_up_to_what_the_request_can_use(llm, growths, monkeypatch):
    monkeypatch.setattr(generation, "NEW_TOKENS_AT_FIRST", 0)
    llm.generate([5], max_new_tokens=130, ignore_eos=True)
    assert growths == [4, 6]


@pytest.mark.parametrize("llm", ["llama", "float_bundle"], indirect=True)
def test_the_pages_of_a_finished_row_are_used_again(llm, growths, monkeypatch):
    prompts = [random_tokens(158), [5]]  # the first soon reaches the end of the context
    expected = [llm.generate(prompt, max_new_tokens=70, ignore_eos=True) for prompt in prompts]
    monkeypatch.setattr(generation, "NEW_TOKENS_AT_FIRST", 3)
    assert llm.generate(prompts, max_new_tokens=70, ignore_eos=True) == expected
    assert growths == []


def test_a_huge_limit_costs_nothing_until_it_is_used(llama, tmp_path):
    llm = stl.LLM(edited_copy(llama, tmp_path / "m", {"max_position_embeddings": 2**24}))
    stream = llm.stream([5, 6], max_new_tokens=10**9, ignore_eos=True)
    assert list(itertools.islice(stream, 3)) == llm.generate([5, 6], max_new_tokens=3)


def test_an_allocation_that_fails_is_named(llm):
    with pytest.raises(stl.InputError, match=r"out of memory for a KV cache of .* TiB"):
        llm._engine.grow_cache(llm._engine.new_cache(2), 2**40)


def test_it_does_not_grow_into_memory_that_is_not_there(llm, monkeypatch, tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal:  900 kB\nMemAvailable:    1 kB\n")
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(generation, "NEW_TOKENS_AT_FIRST", 0)
    with pytest.raises(stl.InputError, match=r"out of memory .*1.0 KiB are available"):
        llm.generate([5], ignore_eos=True)
