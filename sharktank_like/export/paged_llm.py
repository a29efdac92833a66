"""The entries of a paged language model: `prefill_bsN`, `decode_bsN`, `score_bs1` and others."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sharktank_like import ops
from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import (
    TOKENS_PER_CALL,
    CachePiece,
    DeviceCache,
    Extent,
    Port,
    gpu_driver_of,
)
from sharktank_like.bundle.pools import CACHE, STATE, TABLES, Pool, dtype_of
from sharktank_like.export.entries import EntryPoint
from sharktank_like.export.functions import SIZES, Body, Inputs
from sharktank_like.export.module import ModuleBuilder, Tapped
from sharktank_like.models.nodes import mixes_tokens
from sharktank_like.models.pools import PagePlan
from sharktank_like.models.step import Step
from sharktank_like.ops.emit.tracing import Buffer, Symbol
from sharktank_like.ops.kernels.shared.channels import round_up
from sharktank_like.ops.paging import Batch, Geometry
from sharktank_like.sharding.ranks import Rank
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.theta import Theta

MOST_INLINED_BLOCKS = 64
"""Counted once per rank. Up to here, inlining costs a few minutes of compiling at most."""
MOST_PROBED_BYTES = 2**30
"""Of weights in one part of a probe, whose intermediate results are all in memory at once."""


@dataclass(frozen=True)
class StagePlan:
    """What one module computes: a range of blocks, on all ranks."""

    ranks: Sequence[Rank]
    blocks: range
    options: ExportOptions
    activation_dtype: str
    cache_dtype: str
    max_seq_len: int

    @property
    def has_head(self) -> bool:
        return self.blocks.stop == len(self.ranks[0].decoder.blocks)

    @property
    def is_whole(self) -> bool:
        return self.has_head and self.blocks.start == 0

    @property
    def outlines_blocks(self) -> bool:
        """Inlined blocks run faster, but across devices, compiling them takes quadratic time."""
        return len(self.ranks) > 1 and len(self.ranks) * len(self.blocks) > MOST_INLINED_BLOCKS

    def pages(self, rank: int = 0) -> PagePlan:
        return self.ranks[rank].decoder.page_plan(self.blocks)

    def geometry(self, rank: int, pool: Pool) -> Geometry:
        return self.pages(rank).geometry(pool, self.options.block_seq_stride)

    def caches(self, rank: int) -> list[DeviceCache]:
        caches = []
        for pool in self.pages().pools:
            owners = tuple(self.pages().owners(pool))
            piece = CachePiece(
                f"{pool}{rank}" if len(self.ranks) > 1 else pool,
                Extent.of(self.blocks),
                Extent.of(self.ranks[rank].kv_heads(owners[0])),
                pool,
                owners if len(owners) < len(self.blocks) else None,
            )
            caches.append(DeviceCache(piece, self.geometry(rank, pool).page_elements))
        return caches

    @property
    def rereads_tokens(self) -> bool:
        blocks = self.ranks[0].decoder.blocks
        return any(blocks[index].layer_embedding for index in self.blocks)

    def probe_parts(self) -> list[range]:
        size = sum(rank.theta("blk", n).nbytes for rank in self.ranks for n in self.blocks)
        length = max(1, len(self.blocks) * MOST_PROBED_BYTES // size)
        return [self.blocks[n : n + length] for n in range(0, len(self.blocks), length)]


def add_entries(module: ModuleBuilder, plan: StagePlan, *, with_probes: bool) -> None:
    options = plan.options
    entries = [] if options.skip_decode else [("decode", size) for size in options.bs_decode]
    if not options.skip_prefill:
        entries = [*(("prefill", size) for size in options.bs_prefill), *entries, ("score", 1)]
    probe_parts = plan.probe_parts() if with_probes else []
    for kind, size in entries:
        writer = _EntryWriter(module, plan, kind, size)
        writer.write()
        if writer.entry.hides_sizes and module.library.functions:
            # It turned out to have torch code, which takes a size from the tensor's type.
            _EntryWriter(module, plan, kind, size).write()
        for blocks in probe_parts:
            _EntryWriter(module, plan, kind, size, probed=blocks).write()
    driver = gpu_driver_of(module.library.target.name)
    if plan.has_head and options.top_k is None:
        width = sum(rank.decoder.vocabulary_size for rank in plan.ranks)
        for size in sorted({size for kind, size in entries if kind != "score"}):
            if driver in ("cuda", "hip"):
                _add_best(module, "greedy", size, width, ("values", "indices"))
            elif driver is None and ("decode", size) in entries and plan.is_whole:
                # IREE allocates two results as one, and cannot bind a part of that in advance.
                _add_best(module, "pick", size, width, ("indices",))


def _add_best(
    module: ModuleBuilder, kind: str, size: int, width: int, names: Sequence[str]
) -> None:
    """Takes another entry's logits where they lie, and finds the best without the host."""

    def best(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> Sequence[Any]:
        return ops.top_k(given["logits"], 1)

    entry = EntryPoint(f"{kind}_bs{size}", module.library, is_probe=False)
    logits = entry.argument(Port("logits", "float32", (size, 1, width)))
    values, indices = module.call(entry, "best", None, best, [{"logits": logits}])[0].results
    results = {"values": values.buffer, "indices": indices.buffer}
    module.add_entry(entry, {name: results[name] for name in names})


def batch_from(inputs: dict[str, Any]) -> Batch:
    return Batch(*(inputs[name] for name in Batch._fields))


class _EntryWriter:
    """Arguments arrive on the first rank, and results leave from it. Each has its own cache."""

    def __init__(
        self,
        module: ModuleBuilder,
        plan: StagePlan,
        kind: str,
        size: int,
        probed: range | None = None,
    ) -> None:
        """With `probed`, it writes the part of the entry's probe that has those blocks."""
        self.module, self.plan, self.kind = module, plan, kind
        self.name, self.blocks = f"{kind}_bs{size}", probed or plan.blocks
        is_probe = probed is not None
        self.ranks = range(len(plan.ranks))
        self.is_for_cpu = module.library.target.backend == "cpu"
        self.is_cpu_decode = self.is_for_cpu and kind == "decode"
        is_one_list = self.is_cpu_decode and not is_probe  # of commands, which is recorded once
        self.entry = EntryPoint(
            self._probe_from(self.blocks.start) if is_probe else self.name,
            module.library,
            is_probe=is_probe,
            on_one_queue=is_one_list and len(plan.ranks) > 1,
            hides_sizes=is_one_list and not module.library.functions,
        )
        self.taps: list[Tapped] = []
        stride = plan.options.block_seq_stride
        tokens = round_up(min(TOKENS_PER_CALL, plan.max_seq_len), stride)
        pages = round_up(plan.max_seq_len, stride) // stride
        arguments = {
            port.name: self.entry.argument(port, largest=pages if "B" in port.shape else tokens)
            for port in self._ports(size)
        }
        self.caches = [self._cache_arguments(rank) for rank in self.ranks]
        self.first, *_ = arguments
        self.arguments = [arguments] + [
            {n: x if is_one_list else self.entry.transfer(x, rank) for n, x in arguments.items()}
            for rank in self.ranks[1:]
        ]
        # Before any kernel, since a store by the host would cut the commands in two.
        self.sizes = {
            (rank, pool): self.entry.store_sizes([own[TABLES[pool]], cache], rank)
            for rank, own in enumerate(self.arguments if self.is_cpu_decode else ())
            for pool, cache in self.caches[rank].items()
        }

    def write(self) -> None:
        plan, blocks = self.plan, self.blocks
        xs = [arguments[self.first] for arguments in self.arguments]
        embedded: list[Symbol] = []
        if blocks.start == 0 or plan.rereads_tokens:
            tokens = [arguments["tokens"] for arguments in self.arguments]
            embedded = self._call("embed", None, self._embed, self._inputs(tokens))
        xs = xs if blocks.start else embedded
        for index in blocks:
            xs = self._block(index, xs, embedded)
        is_final = blocks.stop == plan.blocks.stop
        if is_final and plan.has_head:
            results = self._head(xs)
        else:
            results = {"hidden": self.entry.compact(xs[0]).buffer}
        if not self.entry.is_probe:
            self.module.add_entry(self.entry, results)
        elif is_final:
            caches = {
                cache.piece.name: self.caches[rank][cache.piece.pool].buffer
                for rank in self.ranks
                for cache in plan.caches(rank)
            }
            self.module.add_probe(self.entry, results | caches, self.taps)
        else:
            self.module.add_probe(self.entry, results, self.taps, self._probe_from(blocks.stop))

    def _probe_from(self, block: int) -> str:
        return f"probe_{self.name}" + (f"_from{block}" if block > self.plan.blocks.start else "")

    def _ports(self, size: int) -> list[Port]:
        plan, decode = self.plan, self.kind == "decode"
        rows = (size, 1 if decode else "L")
        hidden = Port("hidden", plan.activation_dtype, (*rows, plan.ranks[0].decoder.width))
        # sharktank's convention has these two the other way round in decode.
        order = ("seq_lens", "start_positions") if decode else ("start_positions", "seq_lens")
        tokens = Port("tokens", "int64", rows)
        return [
            hidden if self.blocks.start else tokens,
            *(Port(name, "int64", (size,)) for name in order),
            *(
                Port(TABLES[p], "int64", (size, 1 if p == STATE else "B"))
                for p in plan.pages().pools
            ),
            *([tokens] if self.blocks.start and plan.rereads_tokens else []),
        ]

    def _cache_arguments(self, rank: int) -> dict[Pool, Symbol]:
        arguments = {}
        for cache in self.plan.caches(rank):
            pool = cache.piece.pool
            shape = ("pages" if pool == CACHE else f"{pool}_pages", cache.page_elements)
            port = Port(cache.piece.name, dtype_of(pool, self.plan.cache_dtype), shape)
            arguments[pool] = self.entry.argument(port, device=rank, in_place=True)
        return arguments

    def _inputs(self, xs: Sequence[Symbol], pool: Pool | None = None) -> list[dict[str, Any]]:
        table = TABLES[pool or self.plan.pages().pools[0]]
        return [
            {"x": x, **Batch(own["start_positions"], own["seq_lens"], own[table])._asdict()}
            for x, own in zip(xs, self.arguments, strict=True)
        ]

    def _embed(self, rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Any]:
        own = self.plan.ranks[rank]
        step = replace(step, batch=batch_from(given), first_token=own.first_token)
        return [own.decoder.embed(given["x"], theta, step, parse_dtype(self.plan.activation_dtype))]

    def _block(self, index: int, xs: Sequence[Symbol], embedded: Sequence[Symbol]) -> list[Symbol]:
        blocks = tuple(rank.decoder.blocks[index] for rank in self.plan.ranks)
        pool, layer = self.plan.pages().pool_of(index), self.plan.pages().layer_of(index)
        drops = self._drops_tokens(index)

        def body(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Any]:
            cache = self.plan.geometry(rank, pool).layer_in(given["cache"], given["layer"])
            origins: dict[str, Any] = {name: given.get(name) for name in ("tokens", "embedded")}
            step = replace(step, batch=batch_from(given), cache=cache, **origins)
            return [blocks[rank](given["x"], theta, replace(step, last_token_only=drops))]

        inputs, number = self._inputs(xs, pool), self.entry.index(layer)
        for rank, own in enumerate(inputs):
            own |= {"cache": self.caches[rank][pool], "layer": number}
            if blocks[rank].layer_embedding:
                own |= {"tokens": self.arguments[rank]["tokens"], "embedded": embedded[rank]}
            if self.is_cpu_decode:
                own[SIZES] = self.sizes[rank, pool]
        return self._call("block", (blocks, drops), body, inputs, f"blk.{index}")

    def _drops_tokens(self, index: int) -> bool:
        """On a CPU, the logits stay the same to the bit. So the probe keeps every token."""
        rank = self.plan.ranks[0]
        blocks = rank.decoder.blocks
        if self.kind != "prefill" or self.entry.is_probe or index < len(blocks) - 1:
            return False
        needs_all = blocks[index].layer_embedding or mixes_tokens(rank.theta("blk", index))
        return self.is_for_cpu and not needs_all and not self.plan.outlines_blocks

    def _head(self, xs: Sequence[Symbol]) -> dict[str, Buffer]:
        every_token = self.kind == "score"
        k = None if every_token else self.plan.options.top_k

        def head(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> list[Any]:
            decoder, step = self.plan.ranks[rank].decoder, replace(step, batch=batch_from(given))
            return [decoder.head(given["x"], theta, step, every_token=every_token)]

        def select(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> Sequence[Any]:
            first, *others = given.values()
            logits = ops.concatenate(first, others) if others else first
            return [logits] if k is None else ops.top_k(logits, k)

        results = self._call("head", every_token, head, self._inputs(xs))
        if k is not None or len(results) > 1:
            parts = {str(r): self.entry.transfer(x, 0) if r else x for r, x in enumerate(results)}
            results = self.module.call(self.entry, "select", k, select, [parts])[0].results
        names = ("logits",) if k is None else ("values", "indices")
        return {name: self.entry.compact(x).buffer for name, x in zip(names, results, strict=True)}

    def _call(
        self, name: str, key: Hashable, body: Body, inputs: Sequence[Inputs], node: str = ""
    ) -> list[Symbol]:
        def marked(rank: int, theta: Theta, step: Step, given: dict[str, Any]) -> Sequence[Any]:
            if isinstance(given["x"], Symbol):
                given["x"].trace.is_decoding = self.is_cpu_decode
            return body(rank, theta, step, given)

        outputs = self.module.call(
            self.entry,
            name,
            (key, self.is_cpu_decode),
            marked,
            inputs,
            node,
            like_blocks=key if node and self.plan.outlines_blocks else None,
            outlined=bool(node) and self.plan.outlines_blocks and not self.entry.on_one_queue,
        )
        for rank, own in enumerate(outputs):
            position_of = self.plan.ranks[rank].position_of
            self.taps += [Tapped(tap, x, rank, position_of(tap)) for tap, x in own.taps.items()]
        return [own.results[0] for own in outputs]
