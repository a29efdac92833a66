"""Conversations, stop strings and details, in Python and in the terminal."""

import io
import json
import subprocess

import pytest
import torch
import transformers
from hypothesis import given, strategies

import sharktank_like as stl
from sharktank_like.support.chat_template import TemplateFailure, render
from sharktank_like.support.stop_strings import StopStrings
from sharktank_like.support.tokenizer import Tokenizer
from tests.helpers.common import TEXT, reference_model

FIRST = [{"role": "system", "content": TEXT}, {"role": "user", "content": "It was"}]


@pytest.fixture(scope="module")
def llm(llama):
    return stl.LLM(llama)


def test_a_chat_is_that_of_transformers_and_keeps_its_earlier_turns(llama):
    llm, tokenizer = stl.LLM(llama), transformers.AutoTokenizer.from_pretrained(llama)
    messages, known = list(FIRST), 0
    for _ in range(2):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        theirs = reference_model(llama).generate(torch.tensor([prompt]), max_new_tokens=6)
        reply = llm.chat(messages, max_new_tokens=6, details=True)
        assert reply.tokens == theirs[0, len(prompt) :].tolist()
        assert reply.text == tokenizer.decode(reply.tokens, skip_special_tokens=True)
        assert (reply.prompt_tokens, reply.completion_tokens) == (len(prompt), 6)
        assert (reply.finish_reason, reply.cached_tokens) == ("length", known)
        assert "".join(llm.stream_chat(messages, max_new_tokens=6)) == reply.text
        known = len(prompt) // 32 * 32
        messages += [{"role": "assistant", "content": reply.text}, FIRST[1]]
    assert known


def test_a_reply_may_fill_the_context(llm, caplog):
    reply = llm.chat(FIRST, ignore_eos=True, details=True)
    assert reply.prompt_tokens + reply.completion_tokens == 161
    assert "has filled the context" in caplog.text


@pytest.mark.parametrize(
    "messages", ["It", [], ["It"], [{"content": "It"}], [{"role": "user"}], [FIRST[1] | {"x": {1}}]]
)
def test_bad_messages_are_named(llm, messages):
    with pytest.raises(stl.InputError, match="message"):
        llm.chat(messages)


def test_a_reply_in_channels_is_only_what_is_meant_for_the_user(llama):
    theirs = transformers.AutoTokenizer.from_pretrained(llama)
    theirs.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    ours = Tokenizer(theirs.backend_tokenizer.to_str(), "<|channel|>")
    reply = (
        "<|channel|>analysis<|message|>Greet.<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    for text in (reply + "Hello", "Hello"):
        assert "".join(map(ours.reply_detokenizer().add, ours.encode(text))) == "Hello"


def test_a_stop_string(llm):
    whole = llm.generate("It was", max_new_tokens=30, ignore_eos=True)
    stop = whole[12:15]
    cut = llm.generate("It was", stop=stop, ignore_eos=True, details=True)
    assert (cut.text, cut.finish_reason) == (whole.partition(stop)[0], "stop")
    assert "".join(llm.stream("It was", stop=["never", stop], ignore_eos=True)) == cut.text
    assert llm.generate(llm.tokenizer.encode("It was"), stop=stop, ignore_eos=True) == cut.tokens
    assert stop in llm.tokenizer.decode(cut.tokens)


@given(
    strategies.lists(strategies.text("abc", max_size=4)),
    strategies.lists(strategies.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_the_text_ends_before_the_first_stop_string_to_be_complete(pieces, strings):
    whole, stop = "".join(pieces), StopStrings(strings)
    prefixes = (whole[:length] for length in range(len(whole) + 1))
    first = next((prefix for prefix in prefixes if prefix.endswith(tuple(strings))), None)
    expected = min((first.removesuffix(s) for s in strings), key=len) if first else whole
    assert "".join(map(stop.add, pieces)) + stop.rest() == expected
    assert expected + stop.cut == whole


def test_a_seed_does_not_depend_on_the_place_in_a_batch(llm):
    options = {"temperature": 1, "seed": 3, "max_new_tokens": 8}
    other, first, second = llm.generate(["the", "It", "It"], **options)
    assert [first, other] == [llm.generate(prompt, **options) for prompt in ("It", "the")]
    assert second != first


def test_one_process_renders_many_chats_and_is_replaced_after_a_failure(monkeypatch):
    started, start = [], subprocess.Popen
    render("", {})
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(1) or start(*a, **k))
    assert [render("{{ n }}\n!", {"n": n}) for n in range(3)] == ["0\n!", "1\n!", "2\n!"]
    with pytest.raises(TemplateFailure, match="division"):
        render("{{ 1 / 0 }}", {})
    assert started == []
    with pytest.raises(TemplateFailure, match="more than 3 seconds"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", {})
    assert render("again", {}) == "again"


def test_the_command(llm, llama, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("the\n/clear\n\nIt was\r\nbest\n"))
    outcome = command("chat", llama, "--system=times", "--max-new-tokens=4", "--json")
    messages = json.loads(outcome.out)["messages"]
    assert [m["content"] for m in messages if m["role"] != "assistant"] == [
        "times",
        "It was",
        "best",
    ]
    assert messages[-1]["content"] == llm.chat(messages[:-1], max_new_tokens=4)
    monkeypatch.setattr("sys.stdin", io.StringIO("It was\n/exit\nbest\n"))
    expected = llm.chat(FIRST[1:], max_new_tokens=4)
    assert command("chat", llama, "--max-new-tokens=4").out == expected + "\n"
