"""Makes validation's calls on the compiled code."""

from dataclasses import dataclass
from pathlib import Path

import torch

from sharktank_like.export.bundle import Bundle
from sharktank_like.export.compiler import compile_file
from sharktank_like.export.manifest import Probe, Stage
from sharktank_like.export.targets import for_devices, resolve_target
from sharktank_like.runtime.calls import Call
from sharktank_like.runtime.compiled import CompiledEngine
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.eager import batch_of
from sharktank_like.runtime.validation.observation import Observation
from sharktank_like.runtime.validation.run_module import ModuleRunner
from sharktank_like.runtime.validation.scenario import Scenario
from sharktank_like.runtime.validation.tolerances import unwritten_cache
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import parse_dtype


@dataclass(frozen=True)
class Outcome:
    """One call, made three ways. Results are the logits, or the top values and their indices."""

    call: Call
    probe: Observation
    shipped: list[torch.Tensor]
    in_process: list[torch.Tensor]
    """From the shipped entries on caches that they update themselves, which `iree-run-module`
    cannot show."""


@dataclass
class _StageRun:
    stage: Stage
    probes: dict[str, Probe]
    runner: ModuleRunner
    caches: dict[str, torch.Tensor]

    def call(
        self, call: Call, probed: torch.Tensor, shipped: torch.Tensor, observation: Observation
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """From the first argument of the probe and of the shipped entry, to their results."""
        signature, probe = self.stage.entries[call.entry], self.probes[f"probe_{call.entry}"]
        first, rest = signature.arguments[0].name, batch_of(call)._asdict() | self.caches
        observed = self.runner.run(f"probe_{call.entry}", probe.signature, {first: probed, **rest})
        results = self.runner.run(call.entry, signature, {first: shipped, **rest})
        observation.add(probe, observed, [device.cache for device in self.stage.devices])
        self.caches = {name: observed[name].load() for name in self.caches}
        return observed[signature.results[0].name].load(), [r.load() for r in results.values()]


def run_compiled(
    bundle: Bundle, scenario: Scenario, placement: Placement, scratch: Path
) -> tuple[list[Outcome], list[str]]:
    """Returns the outcomes, and any caveat about what was really run."""
    obstacle = placement.obstacle(bundle.manifest)
    if placement.names_gpu:  # then a stand-in is not what was asked for
        placement.require_fit(bundle)
    stand_ins = _compile_stand_ins(bundle, scratch) if obstacle else None
    engine = CompiledEngine(bundle, placement, stand_ins=stand_ins, any_weights=True)
    caveats = [not_tested(obstacle)] if obstacle else []
    if bundle.manifest.gpu_driver and not obstacle:
        caveats = [f"It ran on {engine.devices[0].describe()}."]
    own_caches = engine.new_cache(scenario.page_count)
    probes, dtype, runs = bundle.probes(), parse_dtype(bundle.manifest.kv_cache_dtype), []
    for stage, devices in zip(bundle.manifest.stages, engine.devices, strict=True):
        archives = {device.scope: bundle.folder / device.archive for device in stage.devices}
        caches = {
            device.cache.name: unwritten_cache((scenario.page_count, device.page_elements), dtype)
            for device in stage.devices
        }
        runner = ModuleRunner((stand_ins or bundle.folder) / stage.vmfb, archives, devices, scratch)
        runs.append(_StageRun(stage, probes[stage.mlir], runner, caches))

    outcomes = []
    for call in track(scenario.calls, "Running iree-run-module"):
        observation, probed = Observation(), torch.from_numpy(call.tokens)
        shipped = [probed]
        for run in runs:
            probed, shipped = run.call(call, probed, shipped[0], observation)
        in_process = [torch.from_numpy(r) for r in engine.run(call, own_caches) if r is not None]
        outcomes.append(Outcome(call, observation, shipped, in_process))
    return outcomes, caveats


def not_tested(reason: str) -> str:
    return f"The device itself was NOT tested: {reason}. The same MLIR ran, compiled for this CPU."


def _compile_stand_ins(bundle: Bundle, scratch: Path) -> Path:
    for stage in bundle.manifest.stages:
        flags = for_devices(resolve_target("cpu").flags, len(stage.devices))
        compile_file(bundle.folder / stage.mlir, scratch / stage.vmfb, flags)
    return scratch
