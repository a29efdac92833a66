"""Opens a bundle for validation: on its device, or where that is not here, on a stand-in."""

import math
from collections.abc import Mapping
from pathlib import Path

from sharktank_like.bundle.folder import KERNELS, Bundle
from sharktank_like.ops.emit.specialization import KernelSources
from sharktank_like.runtime.compiled import load_program
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.gate import native_code
from sharktank_like.runtime.session import Program
from sharktank_like.support import records
from sharktank_like.support.files import read_json
from sharktank_like.support.reporting import notice
from sharktank_like.validation.run_module import ModuleRunner, ProgramRunner
from sharktank_like.validation.stand_ins import StandIn

MOST_BYTES_FOR_THE_TOOL = 2**30
_MANY_WEIGHTS = 10**9


class Runners:
    def __init__(self, bundle: Bundle, placement: Placement, scratch: Path) -> None:
        manifest, obstacle = bundle.manifest, placement.obstacle(bundle.manifest)
        if placement.names_gpu:  # then a stand-in is not what was asked for
            placement.require_fit(bundle)
        self._bundle, self._scratch = bundle, scratch
        self.stand_in = StandIn(_kernel_sources(bundle) if obstacle else None)
        self.placement = self.stand_in.placement(placement)
        self.stand_ins = scratch if obstacle else None
        """The folder of the modules that were compiled for this CPU."""
        if obstacle:
            for stage in manifest.stages:
                mlir, count = bundle.folder / stage.mlir, len(stage.devices)
                self.stand_in.compile(mlir, scratch / stage.vmfb, count)
            self._devices = [self.placement.on_cpu(len(s.devices)) for s in manifest.stages]
            self.caveats = [self.stand_in.caveat(obstacle)]
        else:
            self._devices = placement.devices(manifest)
            self.caveats = (
                [f"It ran on {self._devices[0].describe()}."] if manifest.gpu_driver else []
            )
        # For each call, iree-run-module would read all the weights into memory. We map them.
        for stage in manifest.stages:
            bundle.require_files(stage)
        size = sum((bundle.folder / d.archive).stat().st_size for d in manifest.devices)
        probes = (probe for stage in bundle.probes().values() for probe in stage.values())
        is_large = size > MOST_BYTES_FOR_THE_TOOL or any(probe.continued_by for probe in probes)
        if is_large:
            self.caveats.append("For its size, it ran in this process, not in iree-run-module.")
        needs_us = self.stand_in.interprets or self._devices[0].spans_cuda_gpus
        self.is_in_process = is_large or needs_us

    def of_stage(
        self, number: int, program: Program | None = None, ranks: Mapping[str, int] | None = None
    ) -> ModuleRunner | ProgramRunner:
        """`program` is the stage's module, if it is loaded already."""
        bundle, stage, devices = (
            self._bundle,
            self._bundle.manifest.stages[number],
            self._devices[number],
        )
        vmfb = (self.stand_ins or bundle.folder) / stage.vmfb
        if not self.is_in_process:
            archives = {device.scope: bundle.folder / device.archive for device in stage.devices}
            return ModuleRunner(vmfb, archives, devices, self._scratch)
        with native_code():
            program = program or load_program(bundle, stage, devices, vmfb, any_weights=True)
        return ProgramRunner(program, ranks or {}, self._scratch)


def _kernel_sources(bundle: Bundle) -> KernelSources | None:
    if not bundle.manifest.triton_kernels:
        return None
    sizes = (math.prod(t.shape) for d in bundle.manifest.devices for t in d.parameters.values())
    if sum(sizes) > _MANY_WEIGHTS:
        notice(
            "with no GPU, a model of this size takes the interpreter a long time; to leave that to "
            "the card, run `export` and `compile` here, and `validate` there"
        )
    path = bundle.folder / KERNELS
    return records.from_json(KernelSources, read_json(path), str(path))
