"""Runs a bundle in IREE's runtime. This needs only numpy beside it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import Manifest, Stage
from sharktank_like.bundle.pools import Pool
from sharktank_like.runtime.calls import Call, Engine, Kind, Limits, PageCounts, Scores
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.drivers import Devices, require_own_driver
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.session import Program, Session, load_archive
from sharktank_like.support.errors import InputError
from sharktank_like.support.tokenizer import Tokenizer

T = TypeVar("T")

_KINDS: tuple[Kind, ...] = ("prefill", "decode", "score")
_CPU_TOKENS_PER_PREFILL = 256  # more would be no faster


class PerProcess(Generic[T]):
    """What is loaded from a bundle. A forked child lacks our threads, so it loads its own."""

    def __init__(self, bundle: Bundle, load: Callable[[Bundle], T]) -> None:
        self._folder, self._manifest, self._load = bundle.folder.absolute(), bundle.manifest, load
        with native_code():
            self._loaded = {os.getpid(): load(bundle)}

    def get(self) -> T:
        if (pid := os.getpid()) not in self._loaded:
            bundle = Bundle(self._folder)
            if bundle.manifest != self._manifest:
                raise InputError(
                    f"a forked process has to load {bundle.folder} again, but it has changed; "
                    "open it anew"
                )
            with native_code():
                self._loaded.setdefault(pid, self._load(bundle))
        return self._loaded[pid]


def load_program(
    bundle: Bundle, stage: Stage, devices: Devices, vmfb: Path, *, any_weights: bool = False
) -> Program:
    require_own_driver(devices.driver)
    bundle.require_files(stage)
    if not any_weights:
        bundle.require_own_weights(stage)
    try:
        archives = {d.scope: load_archive(bundle.folder / d.archive) for d in stage.devices}
        return Program(vmfb, archives, devices)
    except (RuntimeError, ValueError) as error:
        remedy = f"to build it for this CPU, run `{bundle.rebuild_command()}`"
        raise InputError(f"{error}; {remedy}") from None


def limits_of(manifest: Manifest) -> Limits:
    return Limits(
        manifest.vocabulary_size,
        manifest.max_seq_len,
        manifest.options.block_seq_stride,
        {kind: manifest.batch_sizes(kind) for kind in _KINDS},
        manifest.options.top_k,
        Limits.tokens_per_prefill if manifest.gpu_driver else _CPU_TOKENS_PER_PREFILL,
        manifest.pools,
        mixes_tokens=any(choice.op == "amax" for choice in manifest.kernels),
        runs_ahead=bool(manifest.batch_sizes("pick")),
    )


class CompiledEngine(Engine):
    def __init__(
        self,
        bundle: Bundle,
        placement: Placement,
        stages: Sequence[int] | None = None,
        stand_ins: Path | None = None,
        *,
        any_weights: bool = False,
    ) -> None:
        """Loads `stages`, or all. `stand_ins` is a folder of modules compiled for this CPU."""
        bundle.require_language_model()
        bundle.require_compiled()
        manifest = bundle.manifest
        self.limits, self.end_tokens = limits_of(manifest), manifest.end_tokens
        self.generation_config = manifest.generation_config
        self.tokenizer = Tokenizer.from_folder(bundle.folder)
        if stand_ins is None:
            placement.require_fit(bundle)
            self.devices = placement.devices(manifest)
        else:
            self.devices = [placement.on_cpu(len(stage.devices)) for stage in manifest.stages]
        devices = self.devices

        def load(bundle: Bundle) -> list[Session]:
            sessions = []
            for number in stages or range(len(manifest.stages)):
                stage = manifest.stages[number]
                vmfb = (stand_ins or bundle.folder) / stage.vmfb
                program = load_program(
                    bundle, stage, devices[number], vmfb, any_weights=any_weights
                )
                sessions.append(Session(stage, program, manifest.kv_cache_dtype))
            return sessions

        self._sessions = PerProcess(bundle, load)

    @property
    def sessions(self) -> list[Session]:
        return self._sessions.get()

    def new_cache(self, page_counts: PageCounts) -> list[list[Any]]:
        return [session.new_caches(page_counts) for session in self.sessions]

    def grow_cache(self, cache: list[list[Any]], page_counts: PageCounts) -> list[list[Any]]:
        pairs = zip(self.sessions, cache, strict=True)
        return [session.grow_caches(caches, page_counts) for session, caches in pairs]

    def copy_page(self, cache: list[list[Any]], pool: Pool, source: int, target: int) -> None:
        for session, caches in zip(self.sessions, cache, strict=True):
            session.copy_page(caches, pool, source, target)

    def run(self, call: Call, cache: Any, *, best_only: bool = False) -> Scores:
        if call.steps > 1:
            return Scores(*self.sessions[0].run_ahead(call, cache[0]))
        results: list[Any] = [call.tokens]
        for session, caches in zip(self.sessions, cache, strict=True):
            results = session.run(call, results[0], caches, best_only=best_only)
        return Scores(*results)
