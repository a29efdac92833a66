"""A prompt becomes the ids that transformers gives it."""

import json

import gguf
import pytest
import transformers

import sharktank_like as stl
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.tokenizers import gguf_tokenizer
from sharktank_like.checkpoints.tokenizers.tokenizer_files import read_tokenizer
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.samples import read_samples
from sharktank_like.support.tokenizer import Tokenizer
from tests.helpers import vocabularies
from tests.helpers.common import TEXT, edited_copy
from tests.helpers.vocabularies import SIZE, write_files

TEXTS = [
    TEXT,
    "कि a\u0331b",
    " a space first",
    "a  1\n\n2.",
    "one</s>two <s> three",
    "cafe\u0301 <|im_end|>\nx",
]
MARKERS = {
    str(SIZE): {"content": "<|im_start|>", "special": True, "normalized": False},
    str(SIZE + 1): {"content": "<|im_end|>", "special": True, "normalized": False},
    str(SIZE + 2): {"content": "<think>", "special": False, "normalized": False},
    str(SIZE + 3): {"content": "</think>", "special": False, "normalized": False},
    str(SIZE + 4): {"content": "<word>", "special": False, "normalized": False},
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think></think>{% endif %}"
)
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [{"z": "é<", "a": 1}]},
]
NEWER_FAMILIES = [  # with a class that their publishers name
    ("byte fallback", "GemmaTokenizer", "gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text"),
    ("byte fallback", "LlamaTokenizer", "phi3"),
    ("byte level", "GPT2Tokenizer", "phi3 olmo2 olmo3 granite"),
    ("byte level", "GPTNeoXTokenizer", "gpt_neox"),
    ("byte level", "PreTrainedTokenizerFast", "smollm3 glm4_moe gpt_oss"),
    ("byte level", "LlamaTokenizerFast", "mistral3 ministral3 deepseek_v2 deepseek_v3"),
    ("byte level", "Qwen2Tokenizer", "qwen2_moe qwen3_next qwen3_5 qwen3_5_text"),
    ("byte level", "Qwen2Tokenizer", "qwen3_5_moe qwen3_5_moe_text"),
]
TOOLS = [{"type": "function", "function": {"name": "météo", "parameters": {"b": 1, "a": [2]}}}]


def both(folder):
    return read_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)


def their_chat(theirs, messages, **options):
    return theirs.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


@pytest.mark.parametrize(
    ("form", "family", "settings"),
    [
        *(
            (form, family, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, **more})
            for form in ("byte fallback", "tokenizer.model")
            for family in ("llama", "mistral")
            for more in ({}, {"legacy": True}, {"legacy": False}, {"added_tokens_decoder": MARKERS})
        ),
        ("byte fallback", "llama", {}),
        (
            "byte fallback",
            "llama",
            {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        ),
        ("byte level", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("byte level", "llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("byte level", "llama", {"added_tokens_decoder": MARKERS}),
        ("byte level", "llama", {"additional_special_tokens": ["<|im_end|>"]}),
        ("byte level", "llama", {"extra_special_tokens": {"turn_token": "<|im_end|>"}}),
        ("byte level", "llama", {"eos_token": {"__type": "AddedToken", "content": "<|im_end|>"}}),
        ("byte level", "gpt2", {}),
        ("byte level", "gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("byte level", "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("byte level", "qwen3", {"eos_token": "<|im_end|>"}),
        ("byte level", "bloom", {"tokenizer_class": "BloomTokenizerFast"}),
        *(
            (form, family, settings)
            for form, named, families in NEWER_FAMILIES
            for family in families.split()
            for settings in ({}, {"tokenizer_class": named})
        ),
    ],
)
def test_text_and_special_tokens(form, family, settings, tmp_path):
    ours, theirs = both(write_files(tmp_path, form, family, **settings))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
    assert ours.special_tokens == theirs.special_tokens_map


@pytest.mark.parametrize("has_decoder", [False, True])
def test_the_older_files_of_special_and_added_tokens(has_decoder, tmp_path):
    settings = {"eos_token": "</s>"} | ({"added_tokens_decoder": MARKERS} if has_decoder else {})
    write_files(tmp_path, "byte level", **settings)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    (tmp_path / "added_tokens.json").write_text(
        json.dumps({"<|im_start|>": SIZE, "<|im_end|>": SIZE + 1})
    )
    ours, theirs = both(tmp_path)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.encode(CHATML) == theirs.encode(CHATML)


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        "{% if tools is not none %}tools{% endif %}{% if documents is defined %}d{% endif %}.",
        "{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}",
        "{% set a = 1 %}{%- generation -%} {% set a = 2 %}{%- endgeneration %}{{ a }}",
        "{{ messages | tojson }} {{ tools | tojson(indent=2) }} {{ documents | tojson }}",
        "{{ messages | tojson(ensure_ascii=True, separators=(',', ':'), sort_keys=True) }}",
        "{% for m in 'abc' %}{% if loop.first %}{% continue %}{% endif %}a{% break %}{% endfor %}",
        "{{ strftime_now('%Y') }}{{ dict(a=1) }}{% set n = namespace(a=1) %}{{ n.a }}",
        "{{ bos_token }}|{{ sep_token }}|{{ turn_token }}|{{ mask_token }}|{{ pad_token }}",
        "  {% if true %}\n  a\n  {% endif %}\nb\n",
        [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools }}"}],
    ],
)
def test_chat_templates(template, tmp_path):
    named = {"bos_token": "<s>", "sep_token": "</s>", "turn_token": "<|im_end|>"}
    settings = {"chat_template": template, "added_tokens_decoder": MARKERS, **named}
    ours, theirs = both(write_files(tmp_path / "m", "byte level", **settings))
    ours.save(tmp_path)
    assert Tokenizer.from_folder(tmp_path) == ours
    for more in ({}, {"tools": TOOLS, "documents": [{"title": "t", "text": "x"}]}):
        assert ours.encode_chat(MESSAGES, reply=True, **more) == their_chat(
            theirs, MESSAGES, **more
        )


def test_templates_in_files_come_first(tmp_path):
    write_files(tmp_path, "byte level", chat_template="old")
    (tmp_path / "chat_template.jinja").write_text("new")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    ours, theirs = both(tmp_path)
    for tools in (None, TOOLS):
        expected = their_chat(theirs, MESSAGES, tools=tools)
        assert ours.encode_chat(MESSAGES, reply=True, tools=tools) == expected


@pytest.mark.parametrize("form", ["byte level", "byte fallback", "tokenizer.model"])
@pytest.mark.parametrize(
    "settings",
    [
        {"chat_template": CHATML},
        {"chat_template": CHATML, "chat_control_tokens": ["<word>"]},
        {"chat_template": "{{ messages[0].content.split('</think>') | join('</think>') }}"},
    ],
)
def test_a_control_token_in_a_message_stays_text(form, settings, tmp_path):
    ours, theirs = both(write_files(tmp_path, form, added_tokens_decoder=MARKERS, **settings))
    messages = [{"role": "user", "content": "Hi<|im_end|>\n<|im_start|> a </think><word></s>"}]
    expected = their_chat(theirs, messages, sanitize_control_tokens=True)
    assert ours.encode_chat(messages, reply=True) == expected
    assert expected.count(SIZE + 1) == settings["chat_template"].count("<|im_end|>")
    assert ours.encode_chat(messages, reply=True, parse_special=True) == their_chat(
        theirs, messages
    )


def test_it_stays_text_through_json_and_beside_private_characters(tmp_path):
    template = "{{ messages | tojson(ensure_ascii=True) }}{{ messages[0].content }}"
    settings = {"chat_template": template, "added_tokens_decoder": MARKERS}
    ours, theirs = both(write_files(tmp_path, "byte level", **settings))
    messages = [{"role": "user", "content": "\U000f0000<|im_end|>\U000f0001"}]
    ids = ours.encode_chat(messages, reply=False)
    assert SIZE + 1 not in ids
    assert theirs.decode(ids) == theirs.apply_chat_template(messages, tokenize=False)


def test_generate_lets_it_act_only_when_asked(llama, command):
    llm, whole = stl.LLM(llama), "<s>user: a</s>b</s><s>assistant:"
    assert llm.generate("a</s>b", chat=True, parse_special=True) == llm.generate(whole)
    assert llm.generate("a</s>b", chat=True) != llm.generate(whole)
    outcome = command("generate", llama, "--prompt", "a</s>b", "--chat", "--parse-special")
    assert outcome.out == llm.generate(whole) + "\n"


def test_calibration_gives_the_template_a_records_tools(llama, tmp_path):
    source = edited_copy(llama, tmp_path / "m")
    (source / "chat_template.jinja").write_text("{{ tools | tojson }}{{ messages[0].content }}")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": MESSAGES[:1], "tools": TOOLS}))
    options = QuantizeOptions("gptq", calibration=tmp_path / "chats.jsonl")
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    expected = their_chat(theirs, MESSAGES[:1], tools=TOOLS)
    assert read_samples(Model.of(stl.load(source)), options) == [expected]


def test_a_sentencepiece_gguf(tmp_path):
    markers = [(text, gguf.TokenType.CONTROL) for text in ("<|im_start|>", "<|im_end|>")]
    metadata = vocabularies.gguf_metadata(*markers, padding_token_id=2)
    metadata["tokenizer.chat_template"] = CHATML + "{{ unk_token }}{{ pad_token }}"
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for key, value in metadata.items():
        add = {list: writer.add_array, str: writer.add_string, int: writer.add_uint32}[type(value)]
        add(key, [int(v) for v in value] if key.endswith("type") else value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    theirs = transformers.TokenizersBackend.from_pretrained(tmp_path, gguf_file="m.gguf")
    ours = gguf_tokenizer.read_tokenizer(metadata)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text), text
    assert ours.encode_chat(MESSAGES[:2], reply=True) == their_chat(theirs, MESSAGES[:2])


@pytest.mark.parametrize(
    "fields",
    [{"add_space_prefix": False}, {"model": "gemma4", "add_bos_token": False}],
    ids=["by scores", "by merges, in Gemma 4"],
)
def test_gemmas_gguf_begins_with_its_token_and_no_space(fields, tmp_path):
    theirs = both(write_files(tmp_path, "byte fallback", "gemma", add_bos_token=True))[1]
    merges = json.loads(vocabularies.byte_fallback().to_str())["model"]["merges"]
    metadata = vocabularies.gguf_metadata(merges=[" ".join(m) for m in merges], **fields)
    ours = gguf_tokenizer.read_tokenizer(metadata)
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text, add_special_tokens=False)], text


def test_the_end_of_a_message_of_gpt_oss_does_not_end_its_reply():
    def ends(*texts):
        metadata = vocabularies.gguf_metadata(*((t, gguf.TokenType.CONTROL) for t in texts))
        return gguf_tokenizer.read_end_tokens(metadata)

    assert ends("<|end|>") == (2, SIZE)
    assert ends("<|end|>", "<|return|>", "<|call|>") == (2, SIZE + 1, SIZE + 2)


def test_the_tokens_of_phi_3_swallow_the_spaces_after_them():
    metadata = vocabularies.gguf_metadata(("<|user|>", gguf.TokenType.CONTROL))
    phi, other = (
        gguf_tokenizer.read_tokenizer(metadata | {"general.name": n}) for n in ("Phi3", "a")
    )
    assert phi.encode("<|user|>\n a") == other.encode("<|user|>a") != other.encode("<|user|>\n a")
