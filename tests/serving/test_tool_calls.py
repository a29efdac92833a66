"""Tool calls, in the forms that chat templates give them."""

import json

import pytest
import transformers

from sharktank_like.serving.tool_formats import OURS, learn_format
from sharktank_like.support.tokenizer import Tokenizer
from tests.helpers.common import CHAT_TEMPLATE, edited_copy, write_llama
from tests.helpers.serving import HELLO, Script, serving


def template(calls):
    return (
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}{% endfor %}"
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )


EACH = "{% for c in m.tool_calls %}"
TEMPLATES = {
    "tags": template(EACH + "<call>\n{{ c.function | tojson }}\n</call>{% endfor %}"),
    "a special token": template(
        "[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    ),
    "bare": template(
        "{% if m.tool_calls[1] %}{{ raise_exception('one at a time') }}{% endif %}"
        "{{ m.tool_calls[0].function | tojson }}"
    ),
    "none": CHAT_TEMPLATE,
}
CALL = '{"name": "weather", "arguments": {"city": "Köln"}}'
SAID = {
    "tags": f"Wait.<call>\n{CALL}\n</call><call>\n{CALL}\n</call>",
    "a special token": f"Wait.[CALLS][{CALL}, {CALL}]",
    "bare": CALL,
    "none": f"Wait.<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>",
}
CITY = {"type": "object", "properties": {"city": {"enum": ["Köln", "Rome"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}},
    {"type": "function", "function": {"name": "time", "description": "Of day"}},
]
ROOM = {"tools": TOOLS, "max_tokens": 300}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return write_llama(folder, tokenizer=True, num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture(scope="module", params=TEMPLATES)
def served(request, source, tmp_path_factory):
    folder = edited_copy(source, tmp_path_factory.mktemp("form") / "m")
    # Its place in the vocabulary goes to a special token.
    text = (folder / "tokenizer.json").read_text().replace('"<s>"', '"[CALLS]"')
    (folder / "tokenizer.json").write_text(text)
    settings = (folder / "tokenizer_config.json").read_text().replace('"<s>"', '"[CALLS]"')
    (folder / "tokenizer_config.json").write_text(settings)
    (folder / "chat_template.jinja").write_text(TEMPLATES[request.param])
    with serving(folder) as served:
        served.form, served.folder = request.param, folder
        yield served


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def test_calls_that_the_model_chooses_to_make(served, monkeypatch):
    Script(served, monkeypatch).says(SAID[served.form])
    (choice,), is_bare = served.chat(**ROOM).choices, served.form == "bare"
    assert calls_of(choice.message) == [("weather", {"city": "Köln"})] * (1 if is_bare else 2)
    assert (choice.finish_reason, choice.message.content) == (
        "tool_calls",
        None if is_bare else "Wait.",
    )
    streamed = served.client.chat.completions.stream
    with streamed(model=served.model, messages=HELLO, temperature=0, **ROOM) as stream:
        assert calls_of(stream.get_final_completion().choices[0].message) == calls_of(
            choice.message
        )
    assert len(served.chat(parallel_tool_calls=False, **ROOM).choices[0].message.tool_calls) == 1
    assert served.chat(tool_choice="none", **ROOM).choices[0].message.tool_calls is None


def test_only_a_strict_tool_is_kept_to_its_schema(served, monkeypatch):
    Script(served, monkeypatch).says(SAID[served.form].replace("Köln", "Rxxx"))
    for strict, city in ((True, "Rome"), (False, "Rxxx")):
        tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": strict}}]
        answer = served.chat(parallel_tool_calls=False, tools=tools, max_tokens=300)
        assert calls_of(answer.choices[0].message) == [("weather", {"city": city})]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_neither_a_stop_string_nor_a_hard_schema_spoils_a_call(served, monkeypatch, choice):
    Script(served, monkeypatch).says(SAID[served.form].removeprefix("Wait."))
    function = {"name": "weather", "parameters": {"not": {"required": ["x"]}}}
    fields = {"tools": [{"type": "function", "function": function}], "max_tokens": 300}
    message = served.chat(stop="ö", tool_choice=choice, **fields).choices[0].message
    assert calls_of(message)[0] == ("weather", {"city": "Köln"})


@pytest.mark.parametrize("served", ["bare"], indirect=True)
def test_a_bare_call_may_be_spelled_otherwise(served, monkeypatch):
    Script(served, monkeypatch).says('{"type":"function","name":"time","parameters":{}}')
    assert calls_of(served.chat(**ROOM).choices[0].message) == [("time", {})]


@pytest.mark.parametrize(
    "text",
    [
        "No call <tool, or <cal",
        f"As in {CALL}",
        '{"nam',
        '{"name": "Alice", "arguments": 3}',
        "<think>Use <call> or <tool_call>?</think>No",
    ],
)
def test_text_stays_text(served, monkeypatch, text):
    Script(served, monkeypatch).says(text)
    (choice,) = served.chat(**ROOM).choices
    assert (choice.message.content, choice.message.tool_calls) == (text, None)
    assert choice.finish_reason == "stop"


def test_a_random_model_is_made_to_call(served):
    fields = {"temperature": 2, "seed": 0, "n": 8, "parallel_tool_calls": False, **ROOM}
    made = [calls_of(c.message) for c in served.chat(tool_choice="required", **fields).choices]
    allowed = [[("time", {})], *([("weather", {"city": city})] for city in ("Köln", "Rome"))]
    assert all(calls in allowed for calls in made) and len(set(map(str, made))) > 1
    named = {"type": "function", "function": {"name": "time"}}
    assert calls_of(served.chat(tool_choice=named, **ROOM).choices[0].message) == [("time", {})]


def test_results_go_back_into_the_prompt(served):
    message = (
        served.chat(tool_choice="required", parallel_tool_calls=False, **ROOM).choices[0].message
    )
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    count = served.chat([*HELLO, message, result], tools=TOOLS, max_tokens=1).usage.prompt_tokens
    if served.form == "none":
        bare = served.chat(tools=TOOLS, max_tokens=1).usage.prompt_tokens
        assert count > bare + len(served.engine.tokenizer.encode(OURS.opening + "sunny"))
        return
    function = {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
    theirs = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}]
    expected = transformers.AutoTokenizer.from_pretrained(served.folder).apply_chat_template(
        [*theirs, result], tools=TOOLS, add_generation_prompt=True
    )
    assert count == len(expected["input_ids"])


def test_arguments_that_are_not_json_get_our_own_form():
    calls = "<f={{ c.function.name }}>{% for k in c.function.arguments %}<p={{ k }}>{% endfor %}"
    assert learn_format(Tokenizer("", template(EACH + calls + "{% endfor %}"))) == OURS
