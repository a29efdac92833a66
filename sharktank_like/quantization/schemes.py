"""`quantize`: applies a scheme to a model's linear layers."""

from dataclasses import replace
from typing import Any

from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.calibration import calibrate
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.rounding import rounded_node
from sharktank_like.quantization.samples import read_samples
from sharktank_like.quantization.selection import Plan, peers_of, plan_schemes
from sharktank_like.quantization.subgraphs import subgraphs_of
from sharktank_like.support.arguments import Lora, take_options
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import SCHEME, Dataset
from sharktank_like.types.tensors import PrimitiveTensor
from sharktank_like.types.theta import Theta


def quantize(
    source: Source, scheme: str | None = None, *, lora: Lora = None, **options: Any
) -> Dataset:
    """Returns a new Dataset. Without calibration, its weights are rounded when they are read.

    The keywords are the command's flags. `override` may be a dict from patterns to schemes.
    """
    (chosen,) = take_options({"scheme": scheme, **options}, QuantizeOptions)
    return apply_scheme(load(source, lora=lora), chosen)


def with_default_scheme(options: QuantizeOptions, dataset: Dataset) -> QuantizeOptions:
    if options.scheme is not None:
        return options
    return replace(options, scheme="none" if is_quantized(dataset.root_theta) else "fp8")


def is_quantized(theta: Theta) -> bool:
    return not all(isinstance(leaf, PrimitiveTensor) for leaf in theta.flatten().values())


def apply_scheme(
    dataset: Dataset, options: QuantizeOptions, report: QuantizationReport | None = None
) -> Dataset:
    """Fills in `report`, if there is one."""
    options, model = with_default_scheme(options, dataset), Model.of(dataset)
    plan, report = plan_schemes(model.decoder, options), report or QuantizationReport()
    model = replace(model, theta=_cleared_for(plan, model.theta))
    if options.needs_calibration:
        samples = read_samples(model, options)
        report.calibration_tokens = sum(map(len, samples))
        theta = calibrate(model, plan, options.quantize_kv, samples, report)
    else:
        if options.calibration or options.calibration_samples or options.calibration_length:
            notice(f"the scheme {options.scheme} needs no calibration, so none is done")
        theta = _round_on_demand(model, plan, report)
    for line in report.fallback_lines():
        notice(line)
    applied = {SCHEME: options.scheme} if plan and options.scheme != "none" else {}
    quantized = Dataset(dataset.properties | applied, theta)
    report.bytes_before, report.bytes_after = dataset.nbytes, quantized.nbytes
    return quantized


def _cleared_for(plan: Plan, theta: Theta) -> Theta:
    """Gives each planned node a weight of its own, and no quantizer on its input."""
    leaves = theta.flatten()
    again = 0
    for node in plan:
        weight = leaves.get(f"{node}.weight") or leaves["token_embd.weight"]  # this unties a head
        leaves[f"{node}.weight"], quantizer = weight, leaves.pop(f"{node}.q_input", None)
        again += quantizer is not None or not isinstance(weight, PrimitiveTensor)
    if again:
        notice(f"{again} layers were quantized already, and are rounded again")
    return Theta(leaves)


def _round_on_demand(model: Model, plan: Plan, report: QuantizationReport) -> Theta:
    leaves, readers = model.theta.flatten(), dict[str, list[str]]()
    for subgraph in subgraphs_of(model.decoder):
        for shared in subgraph.inputs:
            nodes = [subgraph.prefix + reader for reader in shared.readers]
            readers |= dict.fromkeys(nodes, nodes)
    for node, scheme in plan.items():
        weight = report.unmeasured[node] = leaves[f"{node}.weight"]
        others = peers_of(node, readers.get(node, ()), plan)
        peers = [model.theta.tensor(other, "weight") for other in others]
        for key, leaf in rounded_node({"weight": weight}, scheme, peers).items():
            leaves[f"{node}.{key}"] = leaf
    return Theta(leaves)
