"""Runs a model in eager torch."""

import math
import os

import numpy as np
import torch

from sharktank_like.bundle.pools import CACHE, Pool, dtype_of
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.models.nodes import mixes_tokens, notice_idle_quantizers
from sharktank_like.models.step import Step
from sharktank_like.ops.paging import Batch
from sharktank_like.runtime import forks  # noqa: F401  # its hooks see to torch's threads
from sharktank_like.runtime.calls import Call, Engine, Limits, PageCounts, Scores, count_in
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.memory import describe_cache, memory_for, require_host_memory
from sharktank_like.support.errors import InputError
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta

Caches = dict[Pool, torch.Tensor]

_STRIDE = 32
_BATCH_SIZES = tuple(range(1, 9))
_SHARE_OF_MEMORY = 0.25


class EagerEngine(Engine):
    def __init__(
        self,
        source: Source,
        placement: Placement,
        activation_dtype: str,
        cache_dtype: str | None,
        max_seq_len: int | None = None,
        *,
        keeps_weights: bool = True,
    ) -> None:
        """Unless it `keeps_weights`, they are decoded at each use, which takes little memory."""
        if placement.device not in (None, "cpu"):
            raise InputError(f"eager torch runs on the device 'cpu', not {placement.device!r}")
        if placement.threads is not None:
            torch.set_num_threads(placement.threads)
        model = Model.of(load(source))
        self.tokenizer, self.end_tokens = model.tokenizer, model.end_tokens
        self.generation_config = model.generation_config
        decoder = self._decoder = model.decoder.for_context(max_seq_len)
        plan = decoder.page_plan()
        self._shapes = {pool: plan.geometry(pool, _STRIDE) for pool in plan.pools}
        self._places = [(plan.pool_of(index), plan.layer_of(index)) for index in plan.span]
        notice_idle_quantizers(model.theta, decoder.nodes())
        self._theta = decoded_if_it_fits(model.theta) if keeps_weights else model.theta
        self._activation_dtype = parse_dtype(activation_dtype)
        self._cache_dtype = model.cache_dtype(cache_dtype, default="float32")
        self.limits = Limits(
            decoder.vocabulary_size,
            max_seq_len or decoder.context_length,
            _STRIDE,
            {"prefill": (1,), "decode": _BATCH_SIZES, "score": (1,)},
            pools={pool: plan.reach(pool) for pool in plan.pools},
            mixes_tokens=mixes_tokens(model.theta),
        )

    def new_cache(self, page_counts: PageCounts) -> Caches:
        return {pool: self._allocate(pool, count_in(pool, page_counts)) for pool in self._shapes}

    def grow_cache(self, cache: Caches, page_counts: PageCounts) -> Caches:
        grown = dict(cache)
        for pool, old in cache.items():
            if (count := count_in(pool, page_counts)) != len(old):
                grown[pool] = self._allocate(pool, count)
                require_host_memory(describe_cache(grown[pool].nbytes), old.nbytes)
                with native_code():
                    grown[pool][: len(old)] = old
        return grown

    def copy_page(self, cache: Caches, pool: Pool, source: int, target: int) -> None:
        with native_code():
            cache[pool][target] = cache[pool][source]

    def run(self, call: Call, cache: Caches, *, best_only: bool = False) -> Scores:
        with native_code(), torch.no_grad(), memory_for("the model's activations"):
            return self._forward(call, cache)

    def _allocate(self, pool: Pool, page_count: int) -> torch.Tensor:
        elements = self._shapes[pool].page_elements
        dtype = parse_dtype(dtype_of(pool, self._cache_dtype))
        with native_code(), memory_for(describe_cache(page_count * elements * dtype.itemsize)):
            return torch.empty(page_count, elements, dtype=dtype)

    def _forward(self, call: Call, caches: Caches) -> Scores:
        decoder, theta, tokens = self._decoder, self._theta, torch.from_numpy(call.tokens)
        step = Step(batch_of(call))
        x = embedded = decoder.embed(tokens, theta, step, self._activation_dtype)
        for index, (pool, layer) in enumerate(self._places):
            cache = self._shapes[pool].layer_in(caches[pool], layer)
            own = Step(batch_of(call, pool), cache, tokens=tokens, embedded=embedded)
            x = decoder.blocks[index](x, theta("blk", index), own)
        return Scores(decoder.head(x, theta, step, every_token=call.kind == "score").numpy())


def batch_of(call: Call, pool: Pool = CACHE) -> Batch:
    return Batch(*map(torch.from_numpy, (call.start_positions, call.seq_lens, call.tables[pool])))


def decoded_if_it_fits(theta: Theta) -> Theta:
    """Decodes the weights once, now. Those of a large model are decoded at each use instead."""

    def decode(leaf: Leaf) -> Leaf | torch.Tensor:
        with native_code():
            return _decoded(leaf) if isinstance(leaf, InferenceTensor) else leaf

    tensors = [leaf for leaf in theta.flatten().values() if isinstance(leaf, InferenceTensor)]
    size = sum(math.prod(tensor.shape) for tensor in tensors) * torch.float32.itemsize
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return theta.transform(decode) if size <= memory * _SHARE_OF_MEMORY else theta


def _decoded(tensor: InferenceTensor) -> torch.Tensor:
    """As `dequantize`. Page faults are most of its time, so this touches little new memory."""
    if isinstance(tensor, PrimitiveTensor) or len(tensor.shape) < 2:
        return tensor.dequantize()
    values = torch.from_numpy(np.empty(tensor.shape, np.float32))  # numpy asks for huge pages
    for rows, slab in tensor.slabs():
        values[rows] = slab
    return values
