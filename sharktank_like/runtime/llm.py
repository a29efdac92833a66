"""`LLM`: one interface to a compiled bundle and to an eager model."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from sharktank_like.bundle.folder import Bundle, is_bundle, refuse_lora
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.generation import generate, score
from sharktank_like.runtime.pages import PagedCache
from sharktank_like.runtime.request import Delta, FinishReason, Request
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.runtime.settings import UNLIMITED, GenerateOptions, ModelSettings
from sharktank_like.runtime.speculation import Speculation
from sharktank_like.support import launcher
from sharktank_like.support.arguments import Lora, as_switch, require_type, wrong_type
from sharktank_like.support.detokenizer import Detokenizer
from sharktank_like.support.errors import ArgumentError, InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.flags import float_type_name, require_positive, type_name
from sharktank_like.support.reporting import notice
from sharktank_like.support.stop_strings import StopStrings
from sharktank_like.support.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from sharktank_like.types.dataset import Dataset

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Steps = Iterator[tuple[Request, Delta]]


@dataclass(frozen=True)
class Completion:
    text: str | None
    """None if the model has no tokenizer."""
    tokens: list[int]
    """Without an end token, but with those of a stop string."""
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    """An end token counts."""
    cached_tokens: int
    """Those of the prompt that were not computed again."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Those of the drafted ones that were right."""


class LLM:
    """A bundle runs compiled, without importing torch. A Dataset or any other source runs eager.

    Eager computes in f32, cache included, unless `activation_dtype` or `kv_cache_dtype` is given.
    `speculate` is "ngram", or the folder of a smaller bundle that drafts tokens.
    """

    def __init__(
        self,
        source: "PathLike | Dataset",
        *,
        lora: Lora = None,
        device: str | None = None,
        threads: int | None = None,
        activation_dtype: "str | torch.dtype | None" = None,
        kv_cache_dtype: "str | torch.dtype | None" = None,
        max_seq_len: int | None = None,
        speculate: PathLike | None = None,
    ) -> None:
        placement = Placement(device, threads)
        self._engine = open_engine(
            source, placement, activation_dtype, kv_cache_dtype, max_seq_len, lora
        )
        self._settings = ModelSettings(self._engine)
        self._kept: list[PagedCache] = []
        self._speculation = (
            None if speculate is None else Speculation(speculate, self._engine, placement)
        )

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._engine.tokenizer

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        chat: bool = False,
        details: bool = False,
        **options: Any,
    ) -> Any:
        """The continuation: text for text, token ids for token ids, and a list for a list.

        The options are `max_new_tokens` (64), `stop`, `ignore_eos`, `temperature` (0, which is
        greedy), `top_k`, `top_p`, `seed`, three penalties and `model_defaults`. `chat` wraps the
        prompt in the model's template, where control tokens in it stay text unless
        `parse_special`. With `details`, each result is a `Completion`.
        """
        with self._engine.checking():
            require_prompt(prompt)
            details = as_switch(details, "details")
        is_single = isinstance(prompt, str) or (len(prompt) > 0 and _is_token(prompt[0]))
        prompts: Any = [prompt] if is_single else prompt
        requests = self._requests(prompts, {"chat": chat, **options}, details=details)
        results: list[Any] = _completions(requests, self._run(requests))
        if not details:
            pairs = zip(prompts, results, strict=True)
            results = [new.text if isinstance(given, str) else new.tokens for given, new in pairs]
        return results[0] if is_single else results

    def stream(self, prompt: Prompt, *, chat: bool = False, **options: Any) -> Iterator[Any]:
        """`generate` for one prompt, piece by piece as the tokens come."""
        steps = self._run(self._requests([prompt], {"chat": chat, **options}))
        if isinstance(prompt, str):
            return (delta.text for _, delta in steps if delta.text)
        return (delta.token for _, delta in steps if delta.token is not None)

    def chat(self, messages: Messages, *, details: bool = False, **options: Any) -> Any:
        """The assistant's reply. It has no limit but the context, unless one is given.

        The prefix that it shares with the last chat is not computed again.
        """
        with self._engine.checking():
            details = as_switch(details, "details")
        request, steps = self._reply(messages, options)
        (completion,) = _completions([request], steps)
        return completion if details else completion.text

    def stream_chat(self, messages: Messages, **options: Any) -> Iterator[str]:
        """`chat`, piece by piece."""
        return (delta.text for _, delta in self._reply(messages, options)[1] if delta.text)

    def logits(self, tokens: Sequence[int]) -> "torch.Tensor":
        """f32 [tokens, vocabulary]: at each position, the scores for the next token."""
        import torch

        with self._engine.checking():
            if isinstance(tokens, str):
                raise wrong_type("tokens", "a list of token ids", tokens)
            tokens = encode_prompt(None, tokens)
        return torch.from_numpy(score(self._engine, tokens))

    def _run(self, requests: Sequence[Request], kept: list[PagedCache] | None = None) -> Steps:
        return generate(self._engine, requests, kept, self._speculation)

    def _requests(
        self, prompts: Sequence[Prompt], given: dict[str, Any], *, details: bool = False
    ) -> list[Request]:
        requests, draws = [], Counter[tuple[int, ...]]()
        with self._engine.checking(), native_code():
            options, sampling = self._settings.resolve(given)
            for prompt in prompts:
                chat = {"chat": options.chat, "parse_special": options.parse_special}
                tokens = self._engine.limits.check_prompt(
                    encode_prompt(self.tokenizer, prompt, **chat)
                )
                is_text = isinstance(prompt, str) or options.stop or (details and self.tokenizer)
                texts = require_tokenizer(self.tokenizer).detokenizer(tokens) if is_text else None
                requests.append(
                    self._request(tokens, options, sampling, texts, draws[tuple(tokens)])
                )
                draws[tuple(tokens)] += 1
        return requests

    def _reply(self, messages: Messages, given: dict[str, Any]) -> tuple[Request, Steps]:
        with self._engine.checking(), native_code():
            options, sampling = self._settings.resolve(given, max_new_tokens=UNLIMITED)
            tokenizer = require_tokenizer(self.tokenizer)
            _require_messages(messages)
            encoded = tokenizer.encode_chat(messages, parse_special=options.parse_special)
            tokens = self._engine.limits.check_prompt(encoded)
            is_open = options.max_new_tokens == UNLIMITED
            if is_open:
                room = self._engine.limits.room_after(len(tokens))
                options = replace(options, max_new_tokens=room)
            request = self._request(tokens, options, sampling, tokenizer.reply_detokenizer(), 0)

        def steps() -> Steps:
            yield from self._run([request], self._kept)
            if is_open and request.finish_reason == "length":
                notice(f"the reply has filled the context of {self._engine.limits.max_seq_len}")

        return request, steps()

    def _request(
        self,
        tokens: list[int],
        options: GenerateOptions,
        sampling: Sampling,
        detokenizer: Detokenizer | None,
        draw: int,
    ) -> Request:
        limits = self._engine.limits
        if (room := limits.room_after(len(tokens))) < options.max_new_tokens:
            notice(f"the context of {limits.max_seq_len} has room for only {room} new tokens")
        end_tokens = () if options.ignore_eos else self._engine.end_tokens
        count, stop = min(room, options.max_new_tokens), StopStrings(options.stop)
        return Request(tokens, count, sampling, end_tokens, draw, detokenizer, stop)


def _completions(requests: Sequence[Request], steps: Steps) -> list[Completion]:
    deltas: dict[Request, list[Delta]] = {request: [] for request in requests}
    for request, delta in steps:
        deltas[request].append(delta)
    return [
        Completion(
            "".join(delta.text for delta in own) if request.detokenizer else None,
            [delta.token for delta in own if delta.token is not None],
            request.finish_reason or "length",
            request.prompt_length,
            len(own),
            request.reused,
            request.drafted,
            request.accepted,
        )
        for request, own in deltas.items()
    ]


def _require_messages(messages: Any) -> None:
    require_type(messages, list | tuple, "messages", "a list of dicts")
    if not messages:
        raise InputError("there are no messages")
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise wrong_type("each message", "a dict with a role", message)
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise wrong_type("a message's content", "a string", message.get("content"))
    try:
        json.dumps(messages)
    except (TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"messages hold only what JSON can: {error}") from None


def open_engine(
    source: "PathLike | Dataset",
    placement: Placement,
    activation_dtype: object = None,
    kv_cache_dtype: object = None,
    max_seq_len: int | None = None,
    lora: Lora = None,
) -> Engine:
    activation_dtype, kv_cache_dtype = (
        None if dtype is None else type_name(dtype) for dtype in (activation_dtype, kv_cache_dtype)
    )
    if isinstance(source, str | os.PathLike) and is_bundle(source):
        if activation_dtype or kv_cache_dtype:
            raise InputError("a bundle's dtypes were fixed when it was exported")
        if max_seq_len is not None:
            raise InputError("a bundle's max_seq_len was fixed when it was exported")
        refuse_lora(source, lora)
        return open_bundle(Bundle(source), placement)

    from sharktank_like.checkpoints.sources import load
    from sharktank_like.runtime.eager import EagerEngine

    activations = float_type_name("activation_dtype", activation_dtype or "float32")
    cache = str(kv_cache_dtype) if kv_cache_dtype else None
    if max_seq_len is not None:
        require_positive("max_seq_len", max_seq_len)
    return EagerEngine(load(source, lora=lora), placement, activations, cache, max_seq_len)


def open_bundle(bundle: Bundle, placement: Placement) -> Engine:
    """Under `torchrun`, a pipelined bundle gets one process per stage."""
    if launcher.process_count() > 1 and len(bundle.manifest.stages) > 1:
        from sharktank_like.runtime.distributed import DistributedEngine

        return DistributedEngine(bundle, placement)

    from sharktank_like.runtime.compiled import CompiledEngine

    return CompiledEngine(bundle, placement)


def require_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError("this model has no tokenizer, so it takes token ids and not text")
    return tokenizer


def require_prompt(prompt: Any) -> None:
    """Text, or a sequence. `Limits.check_prompt` looks at the ids."""
    is_array = getattr(prompt, "ndim", 0) > 0
    if isinstance(prompt, bytes | bytearray) or not (isinstance(prompt, Sequence) or is_array):
        raise wrong_type("a prompt", "text or a list of token ids", prompt)


def encode_prompt(
    tokenizer: Tokenizer | None, prompt: Prompt, *, chat: bool = False, parse_special: bool = False
) -> Sequence[int]:
    require_prompt(prompt)
    if not isinstance(prompt, str):
        if chat:
            raise InputError("the chat template applies to text, not to token ids")
        if not all(map(_is_token, prompt)):
            raise InputError("token ids must be a flat list of whole numbers")
        return prompt
    if chat:
        messages = [{"role": "user", "content": prompt}]
        return require_tokenizer(tokenizer).encode_chat(
            messages, reply=True, parse_special=parse_special
        )
    return require_tokenizer(tokenizer).encode(prompt)


def _is_token(item: object) -> bool:
    return isinstance(item, Integral) or getattr(item, "ndim", None) == 0
