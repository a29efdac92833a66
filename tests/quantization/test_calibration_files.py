import json
from dataclasses import replace

import pytest
import tokenizers
import transformers

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.samples import read_samples
from tests.helpers.common import TEXT

CHAT = [{"role": "user", "content": "the quick fox"}, {"role": "assistant", "content": "déjà vu"}]
RECORDS = [{"text": "It was the best\u2028of times", "id": 1}, {"text": " "}, {"text": TEXT * 9}]


@pytest.fixture(scope="module")
def model(llama):
    return Model.of(stl.load(llama))


@pytest.fixture(scope="module")
def reference(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


@pytest.fixture
def read(model, tmp_path):
    def read(content, name="data.jsonl", encoding="utf-8", model=model, count=4, length=60):
        (tmp_path / name).write_bytes(content.encode(encoding))
        sizes = {"calibration_samples": count, "calibration_length": length}
        return read_samples(model, QuantizeOptions("awq", calibration=tmp_path / name, **sizes))

    return read


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def test_plain_text_gives_its_first_windows(read, reference, caplog):
    tokens = reference.encode(TEXT * 500)
    assert read(TEXT * 500, "a.txt") == [tokens[start : start + 60] for start in (0, 60, 120, 180)]
    assert not caplog.text


def test_each_window_begins_with_the_start_token_if_there_is_one(read, model, reference):
    backend = tokenizers.Tokenizer.from_str(model.tokenizer.definition)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    marking = replace(model, tokenizer=replace(model.tokenizer, definition=backend.to_str()))
    tokens = reference.encode(TEXT)
    got = read(TEXT, "a.txt", model=marking, count=2, length=5)
    assert got == [[0, *tokens[:4]], [0, *tokens[4:8]]]


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        (lines(RECORDS), "a.jsonl", "utf-8"),
        (lines(RECORDS), "a.txt", "utf-16"),
        ("\n" + lines(RECORDS).replace("\n", "\r\n\r\n"), "A.JSONL", "utf-8-sig"),
        (lines(RECORDS[:1]) + "\ufeff" + lines(RECORDS[1:]), "joined", "utf-8"),
        (json.dumps(RECORDS, indent=2), "a.json", "utf-8"),
    ],
    ids=["plain", "utf-16", "windows", "joined", "array"],
)
def test_each_record_is_a_sample(read, reference, caplog, content, name, encoding):
    expected = [reference.encode(RECORDS[0]["text"]), reference.encode(TEXT * 9)[:60]]
    assert read(content, name, encoding) == expected
    assert "gives only 2 of 4 calibration samples" in caplog.text


def test_messages_go_through_the_chat_template(read, reference):
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
    expected = reference.apply_chat_template(CHAT, return_dict=False)
    assert read(lines([{"messages": CHAT}, {"messages": in_parts}])) == [expected, expected]


def test_a_template_that_tells_the_time_gives_the_same_tokens(read, model, reference):
    dated = replace(model.tokenizer, chat_template="\nToday: {{ strftime_now('%f') }}")
    got = read(lines([{"messages": CHAT}]), model=replace(model, tokenizer=dated))
    assert got == [reference.encode("\nToday: 1 Jan 2025")]


def test_token_ids_need_no_tokenizer(read, model):
    bare = replace(model, tokenizer=None)
    assert read('{"input_ids": [5, 6, 7]}', model=bare, length=2) == [[5, 6]]
    with pytest.raises(stl.InputError, match=r"no tokenizer.*input_ids"):
        read(TEXT, "a.txt", model=bare)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "holds no text"),
        ('{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
        ('{"text": "a"}\n{"prompt": "b"}', r"line 2, has no value for 'text'.*\['prompt'\]"),
        ('[{"text": "a"}, 7]', "item 2 of the array at line 1, should be an object"),
        ('{"text": 7}', "not a string"),
        ('{"text": "\\ud800"}', "line 1, cannot be used: the text is not valid UTF-8"),
        ('{"messages": "hello"}', "each have a 'role'"),
        ('{"messages": [{"role": "user"}]}', "'content' is not text"),
        ('{"input_ids": [1.5]}', "not a list of whole numbers"),
        ('{"input_ids": [301]}', "the token 301, and the model has tokens 0 to 300"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, content, message):
    with pytest.raises(stl.InputError, match=rf"data\.jsonl.*{message}"):
        read(content)


def test_a_sample_cannot_be_longer_than_the_context(read):
    with pytest.raises(stl.InputError, match="161 is past the model's context of 160"):
        read(TEXT, "a.txt", length=161)
