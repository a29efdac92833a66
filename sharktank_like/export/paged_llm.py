"""The entries of a paged language model: `prefill_bsN`, `decode_bsN`, `score_bs1` and probes."""

from typing import Any

from sharktank_like import ops
from sharktank_like.export.entries import Entry
from sharktank_like.export.functions import Inputs, Outputs
from sharktank_like.export.manifest import Port
from sharktank_like.export.module import Module
from sharktank_like.export.options import ExportOptions
from sharktank_like.models.decoder import Decoder
from sharktank_like.models.step import Step, Tap
from sharktank_like.ops.paging import Batch, LayerCache
from sharktank_like.ops.tracing import Symbol
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.theta import Theta


def add_entries(module: Module, decoder: Decoder, options: ExportOptions) -> None:
    entries = [] if options.skip_decode else [("decode", size) for size in options.bs_decode]
    if not options.skip_prefill:
        entries = [*(("prefill", size) for size in options.bs_prefill), *entries, ("score", 1)]
    for kind, size in entries:
        for is_probe in (False, True):
            _EntryWriter(module, decoder, options, kind, size, is_probe).write()


def batch_ports(size: int, *, decode: bool = False) -> list[Port]:
    """sharktank's convention has the first two the other way round in decode."""
    order = ("seq_lens", "start_positions") if decode else ("start_positions", "seq_lens")
    return [
        *(Port(name, "int64", (size,)) for name in order),
        Port("page_ids", "int64", (size, "B")),
    ]


def batch_from(inputs: dict[str, Any]) -> Batch:
    return Batch(*(inputs[name] for name in Batch._fields))


class _EntryWriter:
    def __init__(
        self,
        module: Module,
        decoder: Decoder,
        options: ExportOptions,
        kind: str,
        size: int,
        is_probe: bool,
    ) -> None:
        self.module, self.decoder, self.options = module, decoder, options
        self.kind, self.size, self.is_probe = kind, size, is_probe
        self.geometry = decoder.page_geometry(options.block_seq_stride)
        self.entry = Entry(f"{'probe_' * is_probe}{kind}_bs{size}", module.library)
        self.taps: dict[str, Symbol] = {}

    def write(self) -> None:
        entry, decode = self.entry, self.kind == "decode"
        tokens = entry.argument(Port("tokens", "int64", (self.size, 1 if decode else "L")))
        arguments = {
            port.name: entry.argument(port) for port in batch_ports(self.size, decode=decode)
        }
        batch = {name: arguments[name] for name in Batch._fields}
        cache_shape = ("pages", self.geometry.page_elements)
        cache = entry.argument(
            Port("cache", self.options.kv_cache_dtype, cache_shape), in_place=True
        )

        (x,) = self._embed({"tokens": tokens})
        for index in range(len(self.decoder.blocks)):
            (x,) = self._block(
                index, {"x": x, **batch, "cache": cache, "layer": entry.index(index)}
            )
        outputs = self._head({"x": x, **batch})

        names = ("logits",) if len(outputs) == 1 else ("values", "indices")
        results = {name: entry.compact(symbol) for name, symbol in zip(names, outputs, strict=True)}
        if self.is_probe:
            self.module.add_probe(entry, {**results, "cache": cache.buffer}, self.taps)
        else:
            self.module.add_entry(entry, results)

    def _embed(self, inputs: Inputs) -> list[Symbol]:
        def body(theta: Theta, tap: Tap, given: dict[str, Any]) -> list[Any]:
            dtype = parse_dtype(str(self.options.activation_dtype))
            return [self.decoder.embed(given["tokens"], theta, Step(tap=tap), dtype)]

        return self._keep_taps(self.module.call(self.entry, "embed", None, body, inputs))

    def _block(self, index: int, inputs: Inputs) -> list[Symbol]:
        block = self.decoder.blocks[index]

        def body(theta: Theta, tap: Tap, given: dict[str, Any]) -> list[Any]:
            cache = LayerCache(given["cache"], self.geometry, given["layer"])
            return [block(given["x"], theta, Step(batch_from(given), cache, tap))]

        outputs = self.module.call(self.entry, "block", block, body, inputs, f"blk.{index}")
        return self._keep_taps(outputs)

    def _head(self, inputs: Inputs) -> list[Symbol]:
        every_token, k = self.kind == "score", self.options.top_k

        def body(theta: Theta, tap: Tap, given: dict[str, Any]) -> list[Any]:
            step = Step(batch_from(given), tap=tap)
            logits = self.decoder.head(given["x"], theta, step, every_token=every_token)
            return [logits] if every_token or k is None else list(ops.top_k(logits, k))

        return self._keep_taps(self.module.call(self.entry, "head", every_token, body, inputs))

    def _keep_taps(self, outputs: Outputs) -> list[Symbol]:
        self.taps |= outputs.taps
        return outputs.results
