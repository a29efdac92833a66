"""Generated text is the tokenizer's own decoding, whatever the tokens are."""

import random

import pytest
import transformers

import sharktank_like as stl
from sharktank_like.support.tokenizer import Tokenizer
from tests.helpers import vocabularies
from tests.helpers.common import write_llama

KINDS = {"byte level": vocabularies.byte_level, "byte fallback": vocabularies.byte_fallback}
PROMPTS = ["It", "café", "caf\ufffd", "line\n", "世界🙂", " ", "<s>", "a</s>"]


@pytest.fixture(scope="module", params=KINDS)
def backend(request):
    return KINDS[request.param]()


def streamed(backend, prompt, tokens):
    text = Tokenizer(backend.to_str()).detokenizer(prompt)
    return [*map(text.add, tokens), text.rest()]


def random_tokens(backend, generator):
    """Any ids, also past the vocabulary, among whole and broken characters."""
    tokens = []
    for _ in range(generator.randrange(8)):
        whole = backend.encode(generator.choice("é你🙂\n\ufffd"), add_special_tokens=False).ids
        anything = [generator.randrange(vocabularies.SIZE + 9)]
        tokens += generator.choice([whole, whole[:-1], whole[1:], anything, anything, [1]])
    return tokens


def test_pieces_add_up_to_the_decoding_of_any_tokens(backend):
    generator, tokenizer = random.Random(0), Tokenizer(backend.to_str())
    word = backend.encode("the", add_special_tokens=False).ids
    for _ in range(3000):
        tokens, prompt = random_tokens(backend, generator), generator.choice(PROMPTS)
        text = tokenizer.detokenizer(backend.encode(prompt).ids)
        before = [] if prompt == "<s>" else word
        expected = backend.decode(before + tokens).removeprefix(backend.decode(before))
        assert "".join(map(text.add, tokens)) + text.rest() == expected, (prompt, tokens)


def test_a_stray_byte_spoils_its_run_as_in_the_tokenizer():
    backend = vocabularies.byte_fallback()
    tokens = [backend.token_to_id(piece) for piece in ("<0x0A>", "<0xE4>", "▁b")]
    assert streamed(backend, backend.encode("a").ids, tokens) == ["", "", "\ufffd\ufffd b", ""]


def test_words_come_as_soon_as_they_are_generated(backend):
    tokens = backend.encode("a the option", add_special_tokens=False).ids
    assert streamed(backend, tokens[:1], tokens[1:]) == [" the", " option", ""]


@pytest.mark.parametrize("form", ["byte level", "tokenizer.model"])
def test_generate_and_stream_give_that_text(form, tmp_path):
    write_llama(tmp_path, vocab_size=vocabularies.SIZE + 8, num_hidden_layers=1)
    vocabularies.write_files(tmp_path, form, None, add_bos_token=True)
    llm, theirs = stl.LLM(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    word = theirs.encode("the", add_special_tokens=False)
    for seed, prompt in enumerate(["caf\ufffd", "世", "a\n"] * 4):
        options = {"temperature": 3, "seed": seed, "max_new_tokens": 1 + seed, "ignore_eos": True}
        tokens = llm.generate(theirs.encode(prompt), **options)
        expected = theirs.decode(word + tokens, skip_special_tokens=True).removeprefix("the")
        assert llm.generate(prompt, **options) == expected
        assert "".join(llm.stream(prompt, **options)) == expected
