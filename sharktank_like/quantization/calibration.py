"""Calibrates a subgraph at a time: observe, rescale, round, propagate, write and free."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from sharktank_like.bundle.scheme_catalog import CACHE_CODES
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.fisher import Guidance
from sharktank_like.quantization.fitting import NodeFitter
from sharktank_like.quantization.folding import Rescaling, find_rescaling
from sharktank_like.quantization.observing import Observer
from sharktank_like.quantization.progress import Progress
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.selection import Plan, peers_of
from sharktank_like.quantization.subgraphs import (
    Sample,
    Subgraph,
    Tensors,
    best_device,
    subgraphs_of,
)
from sharktank_like.support.errors import InputError
from sharktank_like.support.heap import return_freed_memory
from sharktank_like.support.reporting import track
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.quantizers import StaticScaledQuantizer, scale_for
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Calibration:
    plan: Plan
    samples: Sequence[list[int]]
    cache: str | None = None
    """Names the quantizers that the KV cache gets."""
    guidance: Guidance | None = None
    is_alone: bool = False
    """Whether each node is rounded as if it were the only one, and changes no other."""


@torch.no_grad()
def calibrate(
    model: Model,
    calibration: Calibration,
    report: QuantizationReport,
    progress: Progress | None = None,
) -> Theta:
    """With `progress`, a later call goes on from the last subgraph that this one finished."""
    leaves, subgraphs = model.theta.flatten(), subgraphs_of(model.decoder)
    calibrator, progress = _Calibrator(model, calibration), progress or Progress()
    report.calibration_tokens = sum(map(len, calibration.samples))
    for subgraph in track(
        subgraphs if "output" in calibration.plan else subgraphs[:-1], "Calibrating"
    ):
        before = subgraph.own(leaves)
        for name in before:
            del leaves[subgraph.prefix + name]
        new = progress.kept(subgraph.prefix + "leaves", partial(calibrator.fit, subgraph, before))
        report.add(new.properties)
        after = calibrator.advance(subgraph, before, new.root_theta.flatten())
        leaves |= {subgraph.prefix + name: leaf for name, leaf in after.items()}
        return_freed_memory()
    return Theta({name: leaves[name] for name in _in_order(leaves, model)})


class _Calibrator:
    """Holds the samples' residual streams, on the host, as they enter the next subgraph."""

    def __init__(self, model: Model, calibration: Calibration) -> None:
        self._calibration, cache, self._device = calibration, calibration.cache, best_device()
        self._cache_dtype = None if cache is None else parse_dtype(CACHE_CODES[cache])
        self._floats = [Sample.of(model, tokens) for tokens in calibration.samples]
        self._floats_are_past: Subgraph | None = None
        compensates = any(scheme.compensates for scheme in calibration.plan.values())
        has_drift = compensates and not calibration.is_alone
        self._rounded = copy.deepcopy(self._floats) if has_drift else None
        """The streams of the quantized model, for the schemes that make up for its errors."""
        self._written_with: dict[str, dict[str, Leaf]] = {}
        owners = (block.attention.shares_kv_with for block in model.decoder.blocks)
        self._shared = {f"blk.{owner}." for owner in owners}

    def fit(self, subgraph: Subgraph, leaves: Mapping[str, Leaf]) -> Dataset:
        """The leaves that change, with the record of a report as properties."""
        plan, tensors, report = self._plan_of(subgraph), self._decoded(leaves), QuantizationReport()
        for node in plan:  # so that every reader of a tap has that tap as its input
            if (absorbed := tensors.pop(f"{node}.premul_input", None)) is not None:
                tensors[f"{node}.weight"] = tensors[f"{node}.weight"] * absorbed
        observer = self._observe(subgraph, plan, Theta(tensors))

        kept_cache = self._cache_dtype is None and "attn_v.q_cache" in leaves
        fixed = ["attn_v"] if kept_cache or subgraph.prefix in self._shared else []
        fixed = list(subgraph.nodes) if self._calibration.is_alone else fixed
        rescaling = find_rescaling(subgraph, plan, tensors, observer, fixed)
        for node in rescaling.unfolded:
            report.fall_back(
                subgraph.prefix + node, "premul_input, as its factors cannot be folded"
            )
        changes = rescaling.changes(tensors)
        tensors |= changes
        new: dict[str, Leaf] = {name: PrimitiveTensor(x) for name, x in changes.items()}
        for shared in subgraph.inputs:
            for node in (reader for reader in shared.readers if reader in plan):
                peers = [tensors[f"{peer}.weight"] for peer in peers_of(node, shared.readers, plan)]
                fishers = observer.fishers_of(node, rescaling.of_outputs.get(node))
                fitter = NodeFitter(subgraph.prefix + node, plan[node], report, peers, fishers)
                weight, factors = tensors[f"{node}.weight"], rescaling.of_inputs.get(node)
                fitted = fitter.fit(weight, observer.input_of(node, shared.tap), factors)
                new |= {f"{node}.{key}": leaf for key, leaf in fitted.items()}
        new |= self._cache_quantizers(subgraph, observer, rescaling)
        return Dataset(report.to_json(), Theta(new))

    def advance(
        self, subgraph: Subgraph, leaves: Mapping[str, Leaf], new: Mapping[str, Leaf]
    ) -> dict[str, Leaf]:
        """Returns the subgraph's leaves, quantized, and moves the streams past it."""
        absorbed = {f"{node}.premul_input" for node in self._plan_of(subgraph)}
        finished = {name: leaves[name] for name in leaves if name not in absorbed} | dict(new)
        self._written_with[subgraph.prefix] = {n: new[n] for n in new if n.endswith(".q_cache")}
        if self._floats_are_past is not subgraph:  # an earlier run has fitted it
            self._run(subgraph, self._floats, leaves)
        if self._rounded is not None:
            self._run(subgraph, self._rounded, finished)
        return finished

    def _run(self, subgraph: Subgraph, samples: list[Sample], leaves: Mapping[str, Leaf]) -> None:
        if subgraph.block is not None:
            theta = Theta(self._decoded(leaves))
            for sample in samples:
                sample.stream.copy_(subgraph.run(sample, theta, self._device)[0])

    def _plan_of(self, subgraph: Subgraph) -> Plan:
        plan, prefix = self._calibration.plan, subgraph.prefix
        return {node: plan[prefix + node] for node in subgraph.nodes if prefix + node in plan}

    def _observe(self, subgraph: Subgraph, plan: Plan, theta: Theta) -> Observer:
        observer = Observer(subgraph, plan, self._device, self._calibration.guidance)
        for number, sample in enumerate(self._floats):
            result, float_taps = subgraph.run(sample, theta, self._device)
            if not result.square().sum().isfinite():
                where = subgraph.prefix.rstrip(".") or "the head"
                raise InputError(
                    f"calibration sample {number + 1} overflows f32 in {where}; "
                    "the weights are damaged"
                )
            taps = float_taps
            if self._rounded is not None:
                taps = subgraph.run(self._rounded[number], theta, self._device)[1]
            observer.add(number, taps, float_taps)
            sample.stream.copy_(result)
        self._floats_are_past = subgraph
        return observer

    def _cache_quantizers(
        self, subgraph: Subgraph, observer: Observer, rescaling: Rescaling
    ) -> dict[str, Leaf]:
        dtype, quantizers = self._cache_dtype, dict[str, Leaf]()
        if dtype is None or subgraph.block is None:
            return quantizers
        attention = subgraph.block.attention
        if attention.shares_kv_with is not None:
            return self._written_with[f"blk.{attention.shares_kv_with}."]
        for node, amax in observer.cached_amax.items():
            rescaled = amax / rescaling.of_outputs.get(node, 1)
            scale = scale_for(rescaled.view(attention.kv_head_count, -1).amax(1), dtype)
            quantizers[f"{node}.q_cache"] = StaticScaledQuantizer(scale=scale, dtype=dtype)
        return quantizers

    def _decoded(self, leaves: Mapping[str, Leaf]) -> Tensors:
        """Without quantizers: only the weights are rounded in these runs."""
        return {
            name: leaf.dequantize().contiguous().to(self._device)
            for name, leaf in leaves.items()
            if isinstance(leaf, InferenceTensor)
        }


def _in_order(leaves: Mapping[str, Leaf], model: Model) -> list[str]:
    """That of the model's nodes, in which they are saved and shown."""
    places = {node: place for place, node in enumerate(model.decoder.nodes())}
    return sorted(leaves, key=lambda name: places.get(name.rpartition(".")[0], len(places)))
