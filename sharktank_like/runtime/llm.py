"""`LLM`: one interface to a compiled bundle and to an eager model."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

from sharktank_like.bundle.folder import Bundle, is_bundle, refuse_lora
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.generation import Generation, score
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.support import launcher
from sharktank_like.support.arguments import Lora, check_fields, take_options, wrong_type
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.flags import float_type_name, require_positive, type_name
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from sharktank_like.types.dataset import Dataset

Prompt = str | Sequence[int]

DEFAULT_NEW_TOKENS = 64
_UNLIMITED = 2**62


@dataclass(frozen=True)
class GenerateOptions:
    """The keywords of `generate`, beside those of `Sampling`."""

    chat: bool = False
    parse_special: bool = False
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.max_new_tokens, float) and self.max_new_tokens == math.inf:
            object.__setattr__(self, "max_new_tokens", _UNLIMITED)
        check_fields(self)
        if self.max_new_tokens < 0:
            raise InputError(f"max-new-tokens must be 0 or more, not {self.max_new_tokens}")


class LLM:
    """A bundle runs compiled, without importing torch. A Dataset or any other source runs eager.

    Eager computes in f32, cache included, unless `activation_dtype` or `kv_cache_dtype` is given.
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
    ) -> None:
        placement = Placement(device, threads)
        self._engine = open_engine(
            source, placement, activation_dtype, kv_cache_dtype, max_seq_len, lora
        )
        self._unmentioned = dict(self._engine.generation_config)

    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, chat: bool = False, **options: Any
    ) -> Any:
        """The continuation: text for text, token ids for token ids, and a list for a list.

        The options are `max_new_tokens` (64), `ignore_eos`, `temperature` (0, which is greedy),
        `top_k`, `top_p`, `repetition_penalty` (the model's) and `seed`. `chat` wraps the prompt in
        the model's template, where control tokens in it stay text unless `parse_special`.
        """
        with self._engine.checking():
            require_prompt(prompt)
        is_single = isinstance(prompt, str) or (len(prompt) > 0 and _is_token(prompt[0]))
        prompts: Any = [prompt] if is_single else prompt
        pieces: list[list[Any]] = [[] for _ in prompts]
        for number, piece in self._pieces(prompts, {"chat": chat, **options}):
            pieces[number].append(piece)
        pairs = zip(prompts, pieces, strict=True)
        results = ["".join(new) if isinstance(given, str) else new for given, new in pairs]
        return results[0] if is_single else results

    def stream(self, prompt: Prompt, *, chat: bool = False, **options: Any) -> Iterator[Any]:
        """`generate` for one prompt, piece by piece as the tokens come."""
        pieces = self._pieces([prompt], {"chat": chat, **options})
        return (piece for _, piece in pieces if piece != "")

    def logits(self, tokens: Sequence[int]) -> "torch.Tensor":
        """f32 [tokens, vocabulary]: at each position, the scores for the next token."""
        import torch

        with self._engine.checking():
            if isinstance(tokens, str):
                raise wrong_type("tokens", "a list of token ids", tokens)
            tokens = encode_prompt(None, tokens)
        return torch.from_numpy(score(self._engine, tokens))

    def _pieces(
        self, prompts: Sequence[Prompt], given: dict[str, Any]
    ) -> Iterator[tuple[int, str | int]]:
        engine, tokenizer = self._engine, self._engine.tokenizer
        with engine.checking(), native_code():
            options, sampling = take_options(given, GenerateOptions, Sampling)
            sampling = self._with_models_settings(sampling, given)
            encoded = [
                encode_prompt(tokenizer, p, chat=options.chat, parse_special=options.parse_special)
                for p in prompts
            ]
            texts = {
                number: require_tokenizer(tokenizer).detokenizer(encoded[number])
                for number, prompt in enumerate(prompts)
                if isinstance(prompt, str)
            }
        end_tokens = () if options.ignore_eos else engine.end_tokens
        tokens = Generation(engine, sampling, options.max_new_tokens, end_tokens).run(encoded)

        def pieces() -> Iterator[tuple[int, str | int]]:
            for number, token in tokens:
                yield number, texts[number].add(token) if number in texts else token
            for number, text in texts.items():
                yield number, text.rest()

        return pieces()

    def _with_models_settings(self, sampling: Sampling, given: Mapping[str, Any]) -> Sampling:
        """Applies the publisher's penalty, and names once each setting that is left aside."""
        if sampling.repetition_penalty is None:
            penalty = self._engine.generation_config.get("repetition_penalty")
            try:
                sampling = replace(sampling, repetition_penalty=penalty)
            except InputError as error:
                raise InputError(f"in the model's own settings, {error}; give another") from None
        settled = {"repetition_penalty", *given, *["do_sample"] * bool(sampling.temperature)}
        if unused := [name for name in self._unmentioned if name not in settled]:
            listed = ", ".join(f"{name}={self._unmentioned.pop(name, '')!r:.40}" for name in unused)
            notice(f"these generation settings of the model are not applied: {listed}")
        exported_k = self._engine.limits.top_k
        is_wider = sampling.temperature and (sampling.top_k or math.inf) > (exported_k or 0)
        if exported_k and (is_wider or sampling.penalizes):
            notice(
                f"this bundle returns only its top {exported_k} tokens, so sampling is among those"
            )
        return sampling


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
