"""Runs a model in eager torch."""

import math
import os

import torch

from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.models.nodes import notice_idle_quantizers
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch
from sharktank_like.runtime import forks  # noqa: F401  # its hooks see to torch's threads
from sharktank_like.runtime.calls import Call, Engine, Limits, Scores
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.memory import describe_cache, memory_for, require_host_memory
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.tensors import InferenceTensor, Leaf
from sharktank_like.types.theta import Theta

_STRIDE = 32
_BATCH_SIZES = tuple(range(1, 9))
_SHARE_OF_MEMORY = 0.25


class EagerEngine(Engine):
    def __init__(
        self, source: Source, placement: Placement, activation_dtype: str, cache_dtype: str | None
    ) -> None:
        if placement.device not in (None, "cpu"):
            raise InputError(f"eager torch runs on the device 'cpu', not {placement.device!r}")
        if placement.threads is not None:
            torch.set_num_threads(placement.threads)
        model = Model.of(load(source))
        self.tokenizer, self.end_tokens = model.tokenizer, model.end_tokens
        self.generation_config = model.generation_config
        decoder = self._decoder = model.decoder
        notice_idle_quantizers(model.theta, decoder.nodes())
        self._theta = decoded_if_it_fits(model.theta)
        self._activation_dtype = parse_dtype(activation_dtype)
        self._cache_dtype = parse_dtype(model.cache_dtype(cache_dtype, default="float32"))
        self.limits = Limits(
            decoder.vocabulary_size,
            decoder.context_length,
            _STRIDE,
            {"prefill": (1,), "decode": _BATCH_SIZES, "score": (1,)},
        )

    def new_cache(self, page_count: int) -> torch.Tensor:
        elements = self._decoder.page_geometry(_STRIDE).page_elements
        size = page_count * elements * self._cache_dtype.itemsize
        with native_code(), memory_for(describe_cache(size)):
            return torch.empty(page_count, elements, dtype=self._cache_dtype)

    def grow_cache(self, cache: torch.Tensor, page_count: int) -> torch.Tensor:
        grown = self.new_cache(page_count)
        require_host_memory(describe_cache(grown.nbytes), cache.nbytes)
        with native_code():
            grown[: len(cache)] = cache
        return grown

    def run(self, call: Call, cache: torch.Tensor, *, best_only: bool = False) -> Scores:
        with native_code(), torch.no_grad(), memory_for("the model's activations"):
            return self._forward(call, cache)

    def _forward(self, call: Call, cache: torch.Tensor) -> Scores:
        decoder, theta, batch = self._decoder, self._theta, batch_of(call)
        x = decoder.embed(torch.from_numpy(call.tokens), theta, Step(batch), self._activation_dtype)
        x = decoder.run_blocks(x, theta, batch, cache, _STRIDE)
        return Scores(decoder.head(x, theta, Step(batch), every_token=call.kind == "score").numpy())


def batch_of(call: Call) -> Batch:
    return Batch(*(torch.from_numpy(getattr(call, name)) for name in Batch._fields))


def decoded_if_it_fits(theta: Theta) -> Theta:
    """Decodes the weights once, now. Those of a large model are decoded at each use instead."""

    def decode(leaf: Leaf) -> Leaf | torch.Tensor:
        with native_code():
            return leaf.dequantize() if isinstance(leaf, InferenceTensor) else leaf

    tensors = [leaf for leaf in theta.flatten().values() if isinstance(leaf, InferenceTensor)]
    size = sum(math.prod(tensor.shape) for tensor in tensors) * torch.float32.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return theta.transform(decode) if size <= memory * _SHARE_OF_MEMORY else theta
