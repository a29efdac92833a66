"""`LLM`: one interface to a compiled bundle and to an eager model."""

import math
import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

from sharktank_like.export.bundle import Bundle, is_bundle
from sharktank_like.runtime.calls import Engine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.generation import Generation, score
from sharktank_like.runtime.sampling import Sampling
from sharktank_like.support import launcher
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.flags import float_type_name, type_name
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from sharktank_like.types.dataset import Dataset

Prompt = str | Sequence[int]

DEFAULT_NEW_TOKENS = 64


class LLM:
    """A bundle runs compiled, without importing torch. A Dataset or any other source runs eager.

    Eager computes in f32, cache included, unless `activation_dtype` or `kv_cache_dtype` is given.
    """

    def __init__(
        self,
        source: "PathLike | Dataset",
        *,
        device: str | None = None,
        threads: int | None = None,
        activation_dtype: "str | torch.dtype | None" = None,
        kv_cache_dtype: "str | torch.dtype | None" = None,
    ) -> None:
        placement = Placement(device, threads)
        self._engine = open_engine(source, placement, activation_dtype, kv_cache_dtype)

    def generate(
        self, prompt: Prompt | Sequence[Prompt], *, chat: bool = False, **options: Any
    ) -> Any:
        """The continuation: text for text, token ids for token ids, and a list for a list.

        The options are `max_new_tokens` (64), `ignore_eos`, `temperature` (0, which is greedy),
        `top_k`, `top_p` and `seed`. `chat` wraps the prompt in the model's template.
        """
        is_single = isinstance(prompt, str) or (len(prompt) > 0 and _is_token(prompt[0]))
        prompts: Any = [prompt] if is_single else prompt
        pieces: list[list[Any]] = [[] for _ in prompts]
        for number, piece in self._pieces(prompts, chat, options):
            pieces[number].append(piece)
        pairs = zip(prompts, pieces, strict=True)
        results = ["".join(new) if isinstance(given, str) else new for given, new in pairs]
        return results[0] if is_single else results

    def stream(self, prompt: Prompt, *, chat: bool = False, **options: Any) -> Iterator[Any]:
        """`generate` for one prompt, piece by piece as the tokens come."""
        return (piece for _, piece in self._pieces([prompt], chat, options) if piece != "")

    def logits(self, tokens: Sequence[int]) -> "torch.Tensor":
        """f32 [tokens, vocabulary]: at each position, the scores for the next token."""
        import torch

        return torch.from_numpy(score(self._engine, tokens))

    def _pieces(
        self, prompts: Sequence[Prompt], chat: bool, options: dict[str, Any]
    ) -> Iterator[tuple[int, str | int]]:
        encoded = [encode_prompt(self._engine.tokenizer, prompt, chat=chat) for prompt in prompts]
        tokens = self._generation(**options).run(encoded)
        decoders = [
            require_tokenizer(self._engine.tokenizer).continuation_decoder(ids)
            if isinstance(p, str)
            else int
            for p, ids in zip(prompts, encoded, strict=True)
        ]
        return ((number, decoders[number](token)) for number, token in tokens)

    def _generation(
        self,
        *,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        ignore_eos: bool = False,
        **sampling_options: Any,
    ) -> Generation:
        if max_new_tokens < 0:
            raise InputError(f"max-new-tokens must be 0 or more, not {max_new_tokens}")
        sampling, exported_k = Sampling(**sampling_options), self._engine.limits.top_k
        if sampling.temperature and exported_k and (sampling.top_k or math.inf) > exported_k:
            notice(
                f"this bundle returns only its top {exported_k} tokens, so sampling is among those"
            )
        end_tokens = () if ignore_eos else self._engine.end_tokens
        return Generation(self._engine, sampling, max_new_tokens, end_tokens)


def open_engine(
    source: "PathLike | Dataset",
    placement: Placement,
    activation_dtype: object = None,
    kv_cache_dtype: object = None,
) -> Engine:
    if isinstance(source, str | os.PathLike) and is_bundle(source):
        if activation_dtype or kv_cache_dtype:
            raise InputError("a bundle's dtypes were fixed when it was exported")
        return open_bundle(Bundle(source), placement)

    from sharktank_like.runtime.eager import EagerEngine

    activations = float_type_name("activation_dtype", activation_dtype or "float32")
    cache = type_name(kv_cache_dtype) if kv_cache_dtype else None
    return EagerEngine(source, placement, activations, cache)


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


def encode_prompt(
    tokenizer: Tokenizer | None, prompt: Prompt, *, chat: bool = False
) -> Sequence[int]:
    if not isinstance(prompt, str):
        if chat:
            raise InputError("the chat template applies to text, not to token ids")
        return prompt
    if chat:
        message = {"role": "user", "content": prompt}
        return require_tokenizer(tokenizer).encode_chat([message], reply=True)
    return require_tokenizer(tokenizer).encode(prompt)


def _is_token(item: object) -> bool:
    return isinstance(item, Integral) or getattr(item, "ndim", None) == 0
