"""Runs a bundle in IREE's runtime. This needs only numpy beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sharktank_like.export.bundle import Bundle
from sharktank_like.export.manifest import Manifest, Stage
from sharktank_like.runtime.calls import Call, Engine, Kind, Limits, Scores
from sharktank_like.runtime.devices import Placement, require_this_machine
from sharktank_like.runtime.session import Session
from sharktank_like.support.tokenizer import Tokenizer

_KINDS: tuple[Kind, ...] = ("prefill", "decode", "score")


def limits_of(manifest: Manifest) -> Limits:
    return Limits(
        manifest.vocabulary_size,
        manifest.max_seq_len,
        manifest.options.block_seq_stride,
        {kind: manifest.batch_sizes(kind) for kind in _KINDS},
        manifest.options.top_k,
    )


class CompiledEngine(Engine):
    def __init__(
        self,
        bundle: Bundle,
        placement: Placement,
        stages: Sequence[Stage] | None = None,
        modules: Path | None = None,
    ) -> None:
        """Loads `stages`, or all. `modules` is a folder of stand-ins, compiled for this machine."""
        bundle.require_compiled()
        if modules is None:
            require_this_machine(bundle)
        manifest = bundle.manifest
        self.limits, self.end_tokens = limits_of(manifest), manifest.end_tokens
        self.tokenizer = Tokenizer.from_folder(bundle.folder)
        stages = stages or manifest.stages
        for stage in stages:
            bundle.require_files(stage)
        self._driver, devices = placement.open(len(stages[0].devices))
        self.sessions = [
            Session(bundle, stage, devices, (modules or bundle.folder) / stage.vmfb)
            for stage in stages
        ]

    def new_cache(self, page_count: int) -> list[list[Any]]:
        return [session.new_caches(page_count) for session in self.sessions]

    def run(self, call: Call, cache: Any) -> Scores:
        results: list[Any] = [call.tokens]
        for session, caches in zip(self.sessions, cache, strict=True):
            results = session.run(call, results[0], caches)
        return Scores(*results)
