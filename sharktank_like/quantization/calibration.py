"""Calibrates a subgraph at a time: observe, rescale, round, propagate, write and free."""

import copy
from collections.abc import Mapping, Sequence

import torch

from sharktank_like.bundle.scheme_catalog import CACHE_CODES
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.fitting import NodeFitter
from sharktank_like.quantization.folding import Rescaling, find_rescaling
from sharktank_like.quantization.observing import Observer
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.selection import Plan, peers_of
from sharktank_like.quantization.spilling import spill
from sharktank_like.quantization.subgraphs import Sample, Subgraph, Tensors, subgraphs_of
from sharktank_like.support.errors import InputError
from sharktank_like.support.heap import return_freed_memory
from sharktank_like.support.reporting import track
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.quantizers import StaticScaledQuantizer, scale_for
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta

_HOST = torch.device("cpu")


@torch.no_grad()
def calibrate(
    model: Model,
    plan: Plan,
    cache: str | None,
    samples: Sequence[list[int]],
    report: QuantizationReport,
) -> Theta:
    """Applies `plan`, and gives the KV cache the quantizers that `cache` names."""
    leaves, subgraphs = model.theta.flatten(), subgraphs_of(model.decoder)
    calibrator = _Calibrator(model, plan, cache, samples, report)
    for subgraph in track(subgraphs if "output" in plan else subgraphs[:-1], "Calibrating"):
        own = [name for name in leaves if _node_of(name, subgraph) in subgraph.nodes]
        before = {name.removeprefix(subgraph.prefix): leaves.pop(name) for name in own}
        after = calibrator.advance(subgraph, before)
        leaves |= {subgraph.prefix + name: leaf for name, leaf in after.items()}
        return_freed_memory()
    return Theta({name: leaves[name] for name in _in_order(leaves, model)})


class _Calibrator:
    """Holds the samples' residual streams, on the host, as they enter the next subgraph."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        cache: str | None,
        samples: Sequence[list[int]],
        report: QuantizationReport,
    ) -> None:
        self._plan, self._report = plan, report
        self._cache_dtype = None if cache is None else parse_dtype(CACHE_CODES[cache])
        self._device = torch.device("cuda") if torch.cuda.is_available() else _HOST
        self._floats = [Sample.of(model, tokens) for tokens in samples]
        compensates = any(scheme.compensates for scheme in plan.values())
        self._rounded = copy.deepcopy(self._floats) if compensates else None
        """The streams of the quantized model, for the schemes that make up for its errors."""
        self._written_with: dict[str, dict[str, Leaf]] = {}
        owners = (block.attention.shares_kv_with for block in model.decoder.blocks)
        self._shared = {f"blk.{owner}." for owner in owners}

    def advance(self, subgraph: Subgraph, leaves: dict[str, Leaf]) -> dict[str, Leaf]:
        """Returns the subgraph's leaves, quantized, and moves the streams past it."""
        names = {node: subgraph.prefix + node for node in subgraph.nodes}
        plan = {node: self._plan[name] for node, name in names.items() if name in self._plan}
        tensors = self._decoded(leaves)
        for node in plan:  # so that every reader of a tap has that tap as its input
            if leaves.pop(f"{node}.premul_input", None):
                absorbed = tensors.pop(f"{node}.premul_input")
                tensors[f"{node}.weight"] = tensors[f"{node}.weight"] * absorbed
        observer = self._observe(subgraph, plan, Theta(tensors))

        kept_cache = self._cache_dtype is None and "attn_v.q_cache" in leaves
        fixed = ["attn_v"] if kept_cache or subgraph.prefix in self._shared else []
        rescaling = find_rescaling(subgraph, plan, tensors, observer, fixed)
        for node in rescaling.unfolded:
            self._report.fall_back(names[node], "premul_input, as its factors cannot be folded")
        changes = rescaling.changes(tensors)
        tensors |= changes
        new: dict[str, Leaf] = {name: PrimitiveTensor(x) for name, x in changes.items()}
        for shared in subgraph.inputs:
            for node in (reader for reader in shared.readers if reader in plan):
                peers = [tensors[f"{peer}.weight"] for peer in peers_of(node, shared.readers, plan)]
                fitter = NodeFitter(names[node], plan[node], self._report, peers)
                weight, factors = tensors[f"{node}.weight"], rescaling.of_inputs.get(node)
                fitted = fitter.fit(weight, observer.inputs[shared.tap], factors)
                new |= {f"{node}.{key}": leaf for key, leaf in fitted.items()}
        finished = leaves | spill(new | self._cache_quantizers(subgraph, observer, rescaling))

        if self._rounded is not None and subgraph.block is not None:
            del tensors, changes, new, observer
            theta = Theta(self._decoded(finished))
            for sample in self._rounded:
                sample.stream.copy_(subgraph.run(sample, theta, self._device)[0])
        return finished

    def _observe(self, subgraph: Subgraph, plan: Plan, theta: Theta) -> Observer:
        observer = Observer(subgraph, plan, self._device)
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
            observer.add(taps, float_taps)
            sample.stream.copy_(result)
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
        self._written_with[subgraph.prefix] = quantizers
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


def _node_of(leaf: str, subgraph: Subgraph) -> str | None:
    node = leaf.rpartition(".")[0]
    return node.removeprefix(subgraph.prefix) if node.startswith(subgraph.prefix) else None


def _in_order(leaves: Mapping[str, Leaf], model: Model) -> list[str]:
    """That of the model's nodes, in which they are saved and shown."""
    places = {node: place for place, node in enumerate(model.decoder.nodes())}
    return sorted(leaves, key=lambda name: places.get(name.rpartition(".")[0], len(places)))
