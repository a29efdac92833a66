"""The API through the official client, against transformers and `LLM`."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

import sharktank_like as stl
from tests.helpers.common import TEXT, edited_copy, random_tokens, reference_logits
from tests.helpers.serving import HELLO, Script, serving

TOKENS = random_tokens(70)
NO_END = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def served(float_bundle):
    with serving(float_bundle) as served:
        yield served


@pytest.fixture(scope="module")
def llm(float_bundle):
    return stl.LLM(float_bundle)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


def test_the_model_is_listed(served):
    assert served.client.models.retrieve(served.model).max_model_len == 160
    with pytest.raises(openai.NotFoundError, check=lambda e: e.code == "model_not_found"):
        served.complete(model="gpt-4")


def test_a_completion(served, llm, tokenizer):
    answer, count = served.complete(**NO_END), len(tokenizer.encode("It was"))
    (choice,) = answer.choices
    assert choice.text == llm.generate("It was", max_new_tokens=12, ignore_eos=True)
    assert (answer.object, choice.finish_reason) == ("text_completion", "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (count, count + 12)
    assert served.complete(max_tokens=None, **NO_END).usage.completion_tokens == 16


def test_a_chat_whole_and_streamed(served, llm, tokenizer):
    answer = served.chat()
    assert answer.choices[0].message.content == llm.chat(HELLO, max_new_tokens=12)
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert answer.usage.prompt_tokens == len(prompt)
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == answer.choices[0].message.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], answer.usage)


def test_an_answer_can_be_sent_back(served):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "It"}]}]
    message = served.chat(parts, max_tokens=2).choices[0].message
    plain = [{"role": "system", "content": "It"}, {"role": "assistant", "content": message.content}]
    expected = served.chat(plain + HELLO).choices
    assert served.chat([*parts, message, *HELLO]).choices == expected
    assert served.chat([*parts, message.model_dump(), *HELLO]).choices == expected


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"),
    [(None, "one two, déjà vu"), ("two", "one "), (["vu!", "éj"], "one two, d"), ("one", "")],
)
def test_stopping(served, monkeypatch, stream, stop, text):
    Script(served, monkeypatch).says("one two, déjà vu")
    answer = served.complete(stop=stop, max_tokens=50, stream=stream)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == (text, "stop")


def test_several_prompts_choices_and_seeds(served, llm):
    options = {"temperature": 1, "seed": 5}
    answer = served.complete(["It", "the"], n=3, **options)
    assert [choice.index for choice in answer.choices] == list(range(6))
    texts = [choice.text for choice in answer.choices]
    assert texts == llm.generate(["It"] * 3 + ["the"] * 3, max_new_tokens=12, **options)
    assert len(set(texts)) == 6
    assert served.complete("the", **options).choices[0].text == texts[3]
    assert served.complete("the", temperature=1, seed=-6).choices[0].text != texts[3]
    assert answer.usage.prompt_tokens == len(
        llm.tokenizer.encode("It") + llm.tokenizer.encode("the")
    )


@pytest.mark.parametrize("new", [0, 3])
def test_logprobs_with_echo_are_those_of_transformers(served, llm, llama, new):
    served.complete(TOKENS)  # a prefix in the cache must not hide any
    (choice,) = served.complete(TOKENS, echo=True, logprobs=2, max_tokens=new, **NO_END).choices
    tokens = TOKENS + llm.generate(TOKENS, max_new_tokens=new, ignore_eos=True)
    expected, got = reference_logits(llama, tokens).log_softmax(-1)[:-1], choice.logprobs
    assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
    chosen = expected.gather(1, torch.tensor(tokens[1:])[:, None]).flatten()
    assert got.token_logprobs[1:] == pytest.approx(chosen.tolist(), abs=1e-4)
    best = [value for top in got.top_logprobs[1:] for value in list(top.values())[:2]]
    assert best == pytest.approx(expected.topk(2).values.flatten().tolist(), abs=1e-4)


def test_tokens_are_spelled_in_bytes_and_placed_in_the_text(served, monkeypatch):
    text = "déjà 猫 vu"
    Script(served, monkeypatch).says(text)
    entries = served.chat(logprobs=True, top_logprobs=3, max_tokens=50).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == text.encode()
    assert "bytes:\\xe7" in [entry.token for entry in entries]
    assert all(e.top_logprobs[0].token == e.token and len(e.top_logprobs) == 3 for e in entries)
    (choice,) = served.complete(TEXT, echo=True, logprobs=0, max_tokens=50).choices
    assert choice.text == TEXT + text
    *pairs, end = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    assert all(choice.text.startswith(t, at) for t, at in pairs if not t.startswith("bytes:"))
    assert end == ("</s>", len(choice.text))


def test_penalties_and_biases_follow_their_formula(served, llama, tokenizer):
    tokens, counts, bias = TOKENS[:5], torch.zeros(301), torch.zeros(301)
    bias[[40, 41, 42]] = torch.tensor([4.0, 4.5, 5.0])
    for _ in range(12):
        logits = reference_logits(llama, tokens)[-1] + bias - 0.7 * counts - 0.4 * (counts > 0)
        tokens.append(int(logits.argmax()))
        counts[tokens[-1]] += 1
    assert 1 < counts.max() < 12
    fields = {"frequency_penalty": 0.7, "presence_penalty": 0.4, **NO_END}
    answer = served.complete(tokens[:5], logit_bias={40: 4, 41: 4.5, 42: 5}, **fields)
    assert answer.choices[0].text == tokenizer.decode(tokens[5:], skip_special_tokens=True)


class Inner(pydantic.BaseModel):
    flag: bool


class Verdict(pydantic.BaseModel):
    kind: Literal["été", "winter"]
    count: int = pydantic.Field(ge=3, le=99)
    inner: Inner


def test_a_random_model_keeps_to_a_schema(served):
    answer = served.client.chat.completions.parse(
        model=served.model, messages=HELLO, response_format=Verdict, n=6, seed=1, temperature=2
    )
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}
    assert len({choice.message.parsed.count for choice in answer.choices}) > 1


def test_any_json_object(served, monkeypatch):
    Script(served, monkeypatch).says('{"a": [1, null]} and more')
    answer = served.chat(response_format={"type": "json_object"}, max_tokens=50)
    assert json.loads(answer.choices[0].message.content) == {"a": [1, None]}


def test_a_second_request_finds_its_prefix(served):
    prompt = random_tokens(100, seed=7)
    first, again = served.complete(prompt), served.complete(prompt)
    other = served.complete([*prompt[:70], 5, 6])
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in (first, again, other)]
    assert cached == [0, 96, 64]
    assert again.choices == first.choices


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


IMAGE = [{"type": "image_url", "image_url": {"url": "data:,"}}]
REFUSED = [
    ({"suffix": "x"}, "suffix", "not supported"),
    ({"best_of": 3}, "best_of", "not supported"),
    ({"min_p": 0.1}, "min_p", "not supported"),
    ({"temperature": "hot"}, "temperature", "valid number"),
    ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
    ({"max_tokens": -1}, "max_tokens", "greater than or equal to 0"),
    ({"max_tokens": 10**30}, "max_tokens", "maximum context length is 160"),
    ({"n": 129}, "n", "128"),
    ({"prompt": [[5]] * 100, "n": 3}, None, "300 choices, and the limit is 256"),
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": [5, 301]}, "prompt", "outside the vocabulary"),
    ({"prompt": [5, 2**70]}, "prompt", "whole numbers"),
    ({"prompt": [5] * 161}, "prompt", "has 161 tokens"),
    ({"prompt": "x" * 10**6}, "prompt", "1,000,000 characters"),
    ({"logit_bias": {"301": 1}}, "logit_bias", "outside the vocabulary"),
    ({"logprobs": 21}, "logprobs", "20"),
    ({"stop": ["a"] * 17}, None, "the limit is 16"),
    ({"stop": ""}, None, "cannot be empty"),
    (schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
    (schema({"$ref": "#/nowhere"}), None, "cannot be enforced"),
    (schema({"$ref": "#"}), None, "cannot be enforced"),
    ({"repetition_penalty": 1e-50}, "repetition_penalty", "0.01"),
    ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [{"role": "user"}]}, "messages.0", "no content"),
    ({"messages": [{"role": "user", "content": IMAGE}]}, "messages.0.content.0.type", "'text'"),
    ({"messages": HELLO, "reasoning_effort": "low"}, "reasoning_effort", "not supported"),
    ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "not in tools"),
]


@pytest.mark.parametrize(("body", "param", "message"), REFUSED, ids=lambda x: str(x)[:30])
def test_what_is_wrong_or_lacking_is_refused(served, body, param, message):
    if "messages" in body:
        status, text = served.fetch("/v1/chat/completions", body | {"stream": True})
    else:
        status, text = served.fetch("/v1/completions", {"prompt": "It"} | body)
    error = json.loads(text)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", b"{}", 404),
        ("/v1/completions", None, 405),
        *(
            ("/v1/completions", body, 400)
            for body in (b"", b"[1]", b"{", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}')
        ),
        ("/v1/completions", b'{"prompt": "It", "temperature": NaN}', 400),
    ],
    ids=lambda x: str(x)[:30],
)
def test_every_error_has_openais_shape(served, path, body, status):
    got, text = served.fetch(path, body)
    assert (got, set(json.loads(text)["error"])) == (status, {"message", "type", "param", "code"})


def test_the_models_defaults_apply_on_request(llama, tmp_path):
    folder = edited_copy(llama, tmp_path / "m")
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 3}')
    llm, options = stl.LLM(folder), {"seed": 1, "max_new_tokens": 12}
    for is_asked, top_k in ((False, None), (True, 3)):
        with serving(folder, model_defaults=is_asked) as served:
            text = served.complete(temperature=None, seed=1).choices[0].text
        assert text == llm.generate("It was", temperature=1, top_k=top_k, **options)
    assert text == llm.generate("It was", model_defaults=True, **options)
    assert llm.generate("It", model_defaults=True, temperature=0) == llm.generate("It")
