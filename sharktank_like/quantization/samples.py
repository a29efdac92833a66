"""From a calibration file to samples of token ids."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sharktank_like.bundle.quantize_options import (
    DEFAULT_LENGTH,
    DEFAULT_SAMPLES,
    OWN_LENGTH,
    SLOW_SAMPLES,
    QuantizeOptions,
)
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.own_samples import write_samples
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import read_text
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"')
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_CHARACTERS_PER_TOKEN = 8
_FIXED_DATE = "{% macro strftime_now(pattern) %}1 Jan 2025{% endmacro %}"


@dataclass(frozen=True)
class TextReader:
    """What matters here of a model."""

    tokenizer: Tokenizer | None
    context_length: int
    vocabulary_size: int


def read_samples(model: Model, options: QuantizeOptions) -> list[list[int]]:
    """Those of the calibration file, or with none, the model's own."""
    sizes = model.decoder.context_length, model.decoder.vocabulary_size
    if options.calibration is not None:
        return samples_for(TextReader(model.tokenizer, *sizes), options)
    count, length = (
        options.calibration_samples or SLOW_SAMPLES,
        _length(options, sizes[0], OWN_LENGTH),
    )
    notice(
        f"there is no --calibration file, so the model writes its own samples: {count} of "
        f"{length} tokens, with a fixed seed"
    )
    return write_samples(model, count, length)


def with_fewer_samples(options: QuantizeOptions) -> QuantizeOptions:
    """For work that runs the samples backwards too."""
    return replace(options, calibration_samples=options.calibration_samples or SLOW_SAMPLES)


def _length(options: QuantizeOptions, context: int, usual: int) -> int:
    length = options.calibration_length or min(usual, context)
    if length > context:
        raise InputError(f"--calibration-length {length} is past the model's context of {context}")
    return length


def samples_for(model: TextReader, options: QuantizeOptions) -> list[list[int]]:
    """The file's first samples, so that the same file always gives the same ones."""
    path, count = Path(str(options.calibration)), options.calibration_samples or DEFAULT_SAMPLES
    length = _length(options, model.context_length, DEFAULT_LENGTH)
    text = read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        model = _undated(model)
        encoded = (_encode_record(model, record, where) for where, record in _records(text, path))
        samples = [tokens[:length] for tokens in itertools.islice(filter(None, encoded), count)]
    else:
        samples = _windows(_tokenizer(model, str(path)), text, count, length)
    if not samples:
        raise InputError(f"{path} holds no text to calibrate on")
    size = model.vocabulary_size
    if outside := [token for tokens in samples for token in tokens if not 0 <= token < size]:
        raise InputError(
            f"{path} gives the token {outside[0]}, and the model has tokens 0 to {size - 1}"
        )
    if len(samples) < count:
        notice(
            f"{path} gives only {len(samples)} of {count} calibration samples, "
            f"with {sum(map(len, samples))} tokens in all"
        )
    return samples


def _windows(tokenizer: Tokenizer, text: str, count: int, length: int) -> list[list[int]]:
    """Consecutive windows of tokens, each after the start token if the model uses one."""
    if not text.strip():
        return []
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", special_tokens=False)
    opening = list(itertools.takewhile(lambda token: token not in bare, marked))[: length - 1]
    step = length - len(opening)
    characters = count * step * _CHARACTERS_PER_TOKEN
    while True:  # a corpus may be far longer than what is needed of it
        tokens = tokenizer.encode(text[:characters], special_tokens=False)
        if characters >= len(text) or len(tokens) > (count + 1) * step:
            break
        characters *= 2
    starts = range(0, len(tokens), step)[:count]
    return [opening + tokens[start : start + step] for start in starts]


def _undated(model: TextReader) -> TextReader:
    """Some chat templates tell today's date, which would change the result from day to day."""
    if (tokenizer := model.tokenizer) is None:
        return model
    plain, for_tools = (
        template and f"{_FIXED_DATE}\n{template}"  # Jinja drops that line break
        for template in (tokenizer.chat_template, tokenizer.tool_use_template)
    )
    undated = replace(tokenizer, chat_template=plain, tool_use_template=for_tools)
    return replace(model, tokenizer=undated)


def _records(text: str, path: Path) -> Iterator[tuple[str, object]]:
    """Each JSON value, or each item of an array, and where it is. A value may span lines."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line, start = line + text.count("\n", start, space.end()), space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {line}, is not valid JSON: {error}") from None
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield f"{path}, item {number} of the array at line {line},", item
        else:
            yield f"{path}, line {line},", value


def _encode_record(model: TextReader, record: object, where: str) -> list[int]:
    if not isinstance(record, dict):
        raise InputError(f'{where} should be an object such as {{"text": "..."}}: {record!r:.60}')
    if record.get("messages") is not None:
        return _encode_chat(_tokenizer(model, where), record, where)
    if (text := record.get("text")) is not None:
        if not isinstance(text, str):
            raise InputError(f"{where} has a 'text' that is not a string: {text!r:.60}")
        tokenizer = _tokenizer(model, where)
        with _blaming(where):
            return tokenizer.encode(text) if text.strip() else []
    if (ids := record.get("input_ids")) is not None:
        if not isinstance(ids, list) or any(type(token) is not int for token in ids):
            raise InputError(f"{where} has 'input_ids' that are not a list of whole numbers")
        return ids
    raise InputError(
        f"{where} has no value for 'text', 'messages' or 'input_ids'; its fields are {list(record)}"
    )


def _encode_chat(tokenizer: Tokenizer, record: dict[str, Any], where: str) -> list[int]:
    messages = record["messages"]
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise InputError(f"{where} should have 'messages' that each have a 'role' and a 'content'")
    if tokenizer.chat_template is None:
        raise InputError(f"{where} has 'messages', but the model has no chat template; use 'text'")
    plain = [message | {"content": _content(message, where)} for message in messages]
    tools, documents = record.get("tools") or None, record.get("documents") or None
    if not isinstance(tools, list | None) or not isinstance(documents, list | None):
        raise InputError(f"{where} has 'tools' or 'documents' that are not a list")
    if not plain:
        return []
    with _blaming(where):
        return tokenizer.encode_chat(plain, reply=False, tools=tools, documents=documents)


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where} cannot be used: {error}") from None


def _content(message: dict[str, Any], where: str) -> str:
    content = message.get("content")
    if content is None and "tool_calls" in message:
        return ""
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"{where} has a message whose 'content' is not text: {content!r:.60}")
    return "".join(texts)


def _tokenizer(model: TextReader, where: str) -> Tokenizer:
    if model.tokenizer is None:
        raise InputError(
            f"{where} is text, but the model has no tokenizer; "
            'calibrate on JSON Lines such as {"input_ids": [1, 2, 3]}'
        )
    return model.tokenizer
