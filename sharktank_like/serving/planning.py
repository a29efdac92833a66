"""Turns a body into requests for the scheduler, or refuses it."""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.llm import require_tokenizer
from sharktank_like.runtime.request import Guide, Request
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.settings import ModelSettings
from sharktank_like.serving.bodies import Body, ChatBody, CompletionBody, Function, Message, Tool
from sharktank_like.serving.choices import ChatChoice, Choice, TextChoice
from sharktank_like.serving.errors import ApiError
from sharktank_like.serving.grammars import GrammarGuide, Grammars, json_rule
from sharktank_like.serving.spelling import Spelling
from sharktank_like.serving.tool_calls import OptionalCalls, Splitter, call_rules, schema_of
from sharktank_like.serving.tool_formats import (
    OUR_TAGS,
    ToolFormat,
    in_plain_messages,
    learn_format,
)
from sharktank_like.support.detokenizer import Detokenizer
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.support.stop_strings import StopStrings

_COMPLETION_TOKENS = 16  # OpenAI's default


class Planner:
    def __init__(self, engine: Engine, context: int, *, model_defaults: bool) -> None:
        self._engine, self.context = engine, context
        self._limits = replace(engine.limits, max_seq_len=context)
        self._tokenizer = require_tokenizer(engine.tokenizer)
        self._spelling, self._grammars = Spelling(self._tokenizer), Grammars(engine)
        self._longest_token = max(map(len, self._tokenizer.backend.get_vocab()))
        given = {"model_defaults": True} if model_defaults else {"temperature": 1}
        _, self._defaults = ModelSettings(engine).resolve(given)

    def completion(self, body: CompletionBody) -> list[Choice]:
        if body.best_of not in (None, body.n):
            raise ApiError(400, "best_of is not supported, unless it equals n", "best_of")
        guide, choices = self._format_guide(body), list[Choice]()
        for prompt in body.prompts:
            if isinstance(prompt, str):
                self._require_short(len(prompt), "prompt")
            encoded = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            tokens = self._checked(encoded, "prompt")
            count = self._new_tokens(tokens, body.max_tokens, _COMPLETION_TOKENS)
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(tokens)
            for draw in range(body.n):
                texts, own = self._tokenizer.detokenizer(tokens), guide and guide.copy()
                request = self._request(body, tokens, count, draw, texts, own, body.logprobs)
                request.scores_prompt = body.echo and body.logprobs is not None
                choices.append(TextChoice(request, self._spelling, text, echo=body.echo))
        return choices

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs is not None and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ", "max_tokens")
        functions, tokens = _callable_functions(body), self._chat_prompt(body)
        asked = body.max_completion_tokens if body.max_tokens is None else body.max_tokens
        count = self._new_tokens(tokens, asked, self.context)
        top = (body.top_logprobs or 0) if body.logprobs else None
        if functions:
            return self._replies_with_tools(body, functions, tokens, count, top)
        guide, choices = self._format_guide(body), list[Choice]()
        for draw in range(body.n):
            texts, own = self._tokenizer.reply_detokenizer(), guide and guide.copy()
            request = self._request(body, tokens, count, draw, texts, own, top)
            choices.append(ChatChoice(request, self._spelling))
        return choices

    def _replies_with_tools(
        self,
        body: ChatBody,
        functions: list[Function],
        tokens: list[int],
        count: int,
        top: int | None,
    ) -> list[Choice]:
        form, grammars, may_answer = self._tool_format, self._grammars, body.tool_choice == "auto"
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        schemas = {f.name: schema_of(f, grammars, is_forced=not may_answer) for f in functions}
        rules, answer = call_rules(grammars, form, schemas, several=several), _answer_rule(body)
        start = ["start: calls | answer", answer] if may_answer and answer else ["start: calls"]
        calls, is_free = grammars.compile([*start, *rules]), may_answer and not answer
        shown = grammars.special_tokens_in(form.write([("", "")] * 2))
        before, choices = self._tokenizer.decode(tokens[-4:]), list[Choice]()
        for draw in range(body.n):
            guide: Guide = calls.copy(suspends_stop=True)
            if is_free:
                watched = self._tokenizer.reply_detokenizer(shown)
                guide = OptionalCalls(calls.copy(), grammars, Splitter(form, before), watched)
            texts = self._tokenizer.reply_detokenizer(shown)
            request = self._request(body, tokens, count, draw, texts, guide, top)
            splitter = Splitter(form, before) if is_free else Splitter(form, only_at_start=True)
            choices.append(ChatChoice(request, self._spelling, splitter, schemas))
        return choices

    @cached_property
    def _tool_format(self) -> ToolFormat:
        form = learn_format(self._tokenizer)
        if not form.is_native:
            notice("the chat template shows no form of tool call that we read, so ours is used")
        return form

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        messages = [_for_template(n, message) for n, message in enumerate(body.messages)]
        self._require_short(sum(len(message["content"]) for message in messages), "messages")
        offered = [] if body.tool_choice == "none" else body.tools
        tools, tags = [tool.model_dump(exclude_none=True) for tool in offered], list[str]()
        has_calls = any(message.tool_calls or message.role == "tool" for message in body.messages)
        if (tools or has_calls) and not self._tool_format.is_native:
            messages, tools, tags = in_plain_messages(messages, tools), [], OUR_TAGS
        tokens = self._tokenizer.encode_chat(messages, tools=tools or None, acting=tags)
        return self._checked(tokens, "messages")

    def _format_guide(self, body: Body) -> GrammarGuide | None:
        rule = _answer_rule(body)
        return self._grammars.compile(["start: answer", rule]) if rule else None

    def _require_short(self, characters: int, param: str) -> None:
        """Before the time is spent on tokenizing."""
        if characters > self.context * self._longest_token:
            raise self._too_long(f"{param} has {characters:,} characters", param)

    def _checked(self, tokens: Sequence[int], param: str) -> list[int]:
        if len(tokens) > self.context:
            raise self._too_long(f"{param} has {len(tokens):,} tokens", param)
        try:
            return self._engine.limits.check_prompt(tokens)
        except InputError as error:
            raise ApiError(400, str(error), param) from None

    def _new_tokens(self, tokens: Sequence[int], asked: int | None, default: int) -> int:
        room = self._limits.room_after(len(tokens))
        if asked is not None and asked > room:
            raise self._too_long(f"{asked:,} tokens are to follow {len(tokens):,}", "max_tokens")
        return min(default, room) if asked is None else asked

    def _too_long(self, what: str, param: str) -> ApiError:
        message = f"this model's maximum context length is {self.context:,} tokens, but {what}"
        return ApiError(400, message, param, "context_length_exceeded")

    def _request(
        self,
        body: Body,
        tokens: list[int],
        count: int,
        draw: int,
        texts: Detokenizer,
        guide: Guide | None,
        top_logprobs: int | None,
    ) -> Request:
        biases = {int(token): bias for token, bias in body.logit_bias.items()}
        if max(biases, default=0) >= (size := self._engine.limits.vocabulary_size):
            message = f"token {max(biases)} is outside the vocabulary of {size}"
            raise ApiError(400, message, "logit_bias")
        end_tokens: Collection[int] = () if body.ignore_eos else self._engine.end_tokens
        stop = StopStrings([body.stop] if isinstance(body.stop, str) else body.stop)
        return Request(
            list(tokens),
            count,
            self._sampling(body),
            end_tokens,
            draw,
            texts,
            stop,
            biases,
            guide,
            top_logprobs,
        )

    def _sampling(self, body: Body) -> Sampling:
        names = ("temperature", "top_k", "top_p", "repetition_penalty")
        given = body.model_dump(include=set(names), exclude_none=True)
        options = {name: getattr(self._defaults, name) for name in names} | given
        options["top_p"] = max(options["top_p"], sys.float_info.min)
        if options["top_k"] in (0, -1):
            options["top_k"] = None
        if options["temperature"] == 0:  # the best token is among any
            options |= {"top_k": None, "top_p": 1}
        return Sampling(
            seed=None if body.seed is None else body.seed % 2**64,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            **options,
        )


def _answer_rule(body: Body) -> str | None:
    form = body.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise ApiError(400, "json_schema goes with the type json_schema", "response_format")
    schema = form.json_schema.definition if form.json_schema else {"type": "object"}
    return None if form.type == "text" else f"answer: {json_rule(schema)}"


def _callable_functions(body: ChatBody) -> list[Function]:
    functions, choice = [tool.function for tool in body.tools], body.tool_choice
    if len({function.name for function in functions}) < len(functions):
        raise ApiError(400, "two tools have the same name", "tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise ApiError(400, "tool_choice asks for a function that is not in tools", "tool_choice")
    return [] if choice == "none" else functions


def _for_template(number: int, message: Message) -> dict[str, Any]:
    """Templates know no developer, and want text as one string and arguments as an object."""
    content, param = message.content, f"messages.{number}"
    if content is None and not message.tool_calls:
        raise ApiError(400, f"{param} has no content", param)
    record = message.model_dump(exclude={"annotations", "parsed"}, exclude_none=True)
    record["role"] = "system" if message.role == "developer" else message.role
    is_split = isinstance(content, list)
    record["content"] = (
        "\n".join(p["text"] for p in record["content"]) if is_split else content or ""
    )
    for function in (call["function"] for call in record["tool_calls"]):
        try:
            function["arguments"] = json.loads(function["arguments"] or "{}")
        except (ValueError, RecursionError):
            raise ApiError(400, f"{param} has a call whose arguments are not JSON", param) from None
    return {key: value for key, value in record.items() if value != []}
