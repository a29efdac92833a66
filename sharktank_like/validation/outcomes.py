"""Makes validation's calls on the compiled code."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sharktank_like.bundle.folder import Bundle
from sharktank_like.bundle.manifest import Probe, Stage
from sharktank_like.bundle.pools import dtype_of
from sharktank_like.runtime.calls import Call
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.session import final_entry
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.validation.observation import Observation
from sharktank_like.validation.run_module import ModuleRunner, ProgramRunner
from sharktank_like.validation.runners import Runners
from sharktank_like.validation.scenario import Scenario
from sharktank_like.validation.tolerances import unwritten_cache


@dataclass(frozen=True)
class Outcome:
    """One call, made three ways. Results are the logits, or the top values and their indices."""

    call: Call
    probe: Observation
    shipped: list[torch.Tensor]
    in_process: list[torch.Tensor]
    """From the shipped entries on caches that they update themselves, which `iree-run-module`
    cannot show."""
    best: list[torch.Tensor] | None
    """What the entry that picks a token, if there is one, makes of the shipped logits."""
    strays: list[str]
    """Where an interpreted kernel reached outside a tensor."""


@dataclass
class _StageRun:
    stage: Stage
    probes: dict[str, Probe]
    runner: ModuleRunner | ProgramRunner
    caches: dict[str, torch.Tensor]

    def call(
        self, call: Call, probed: torch.Tensor, shipped: torch.Tensor, observation: Observation
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """From the first argument of the probe and of the shipped entry, to their results."""
        signature = self.stage.entries[call.entry]
        given = {name: torch.from_numpy(x) for name, x in call.arguments.items()}
        arguments = given | self.caches | {signature.arguments[0].name: shipped}
        results = self.runner.run(call.entry, signature, arguments)
        probed = self._probe(f"probe_{call.entry}", probed, given, observation)
        return probed, [result.load() for result in results.values()]

    def _probe(
        self, name: str, x: torch.Tensor, given: dict[str, torch.Tensor], observation: Observation
    ) -> torch.Tensor:
        arguments = given | self.runner.keep(self.caches)
        while True:
            probe = self.probes[name]
            first, signature = probe.signature.arguments[0].name, probe.signature
            observed = self.runner.run(name, signature, arguments | {first: x})
            x = observed[signature.results[0].name].load()
            if probe.continued_by is None:
                break
            observation.add(probe, observed, [])
            name = probe.continued_by
        observation.add(probe, observed, [cache.piece for _, cache in self.stage.caches])
        self.caches = {name: observed[name].load() for name in self.caches}
        return x

    def best_of(self, call: Call, logits: torch.Tensor) -> list[torch.Tensor] | None:
        entry = final_entry(self.stage, call, best_only=call.kind != "score")
        if call.kind == "decode" and call.pick_entry in self.stage.entries:
            entry = call.pick_entry
        if entry == call.entry:
            return None
        results = self.runner.run(entry, self.stage.entries[entry], {"logits": logits})
        return [result.load() for result in results.values()]


def run_compiled(
    bundle: Bundle, scenario: Scenario, placement: Placement, scratch: Path
) -> tuple[list[Outcome], list[str]]:
    """Returns the outcomes, and any caveat about what was really run."""
    manifest, runners = bundle.manifest, Runners(bundle, placement, scratch)
    stand_in, is_in_process = runners.stand_in, runners.is_in_process
    engine = CompiledEngine(bundle, runners.placement, None, runners.stand_ins, any_weights=True)
    probes, runs = bundle.probes(), []
    for number, (stage, session) in enumerate(zip(manifest.stages, engine.sessions, strict=True)):
        caches = {
            own.piece.name: unwritten_cache(
                (scenario.page_counts[own.piece.pool], own.page_elements),
                parse_dtype(dtype_of(own.piece.pool, manifest.kv_cache_dtype)),
            )
            for _, own in stage.caches
        }
        ranks = {own.piece.name: rank for rank, own in stage.caches}
        runner = runners.of_stage(number, session.program, ranks)
        runs.append(_StageRun(stage, probes[stage.mlir], runner, caches))

    outcomes, own_caches = [], engine.new_cache(scenario.page_counts)
    for call in track(
        scenario.calls, "Running " + ("the module" if is_in_process else "iree-run-module")
    ):
        observation, probed = Observation(), torch.from_numpy(call.tokens)
        shipped = [probed]
        with stand_in.serving():
            for run in runs:
                probed, shipped = run.call(call, probed, shipped[0], observation)
            own = [torch.from_numpy(r) for r in engine.run(call, own_caches) if r is not None]
            best = runs[-1].best_of(call, shipped[0])
        outcomes.append(Outcome(call, observation, shipped, own, best, stand_in.take_strays()))
    return outcomes, runners.caveats
