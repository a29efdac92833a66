"""`quantize`: applies a scheme to a model's linear layers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.quantization.rounding import round_weight
from sharktank_like.quantization.selection import select_nodes
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.quantizers import DynamicScaledQuantizer
from sharktank_like.types.tensors import PrimitiveTensor
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Scheme:
    dtype: torch.dtype
    weights_per_channel: bool
    inputs_per: Literal["token", "tensor"] | None


_SCHEMES = {
    "fp8": Scheme(torch.float8_e4m3fn, weights_per_channel=True, inputs_per="token"),
    "fp8-tensor": Scheme(torch.float8_e4m3fn, weights_per_channel=False, inputs_per="tensor"),
    "fp8-weight": Scheme(torch.float8_e4m3fn, weights_per_channel=True, inputs_per=None),
}


def quantize(source: Source, scheme: str | None = None, **options: Any) -> Dataset:
    """Returns a new Dataset, whose weights are rounded when they are read.

    The keywords are the command's flags: `exclude` and `quantize_head`.
    """
    return apply_scheme(load(source), QuantizeOptions(scheme, **options))


def with_default_scheme(options: QuantizeOptions, dataset: Dataset) -> QuantizeOptions:
    if options.scheme is not None:
        return options
    return replace(options, scheme="none" if is_quantized(dataset.root_theta) else "fp8")


def is_quantized(theta: Theta) -> bool:
    return not all(isinstance(leaf, PrimitiveTensor) for leaf in theta.flatten().values())


def apply_scheme(dataset: Dataset, options: QuantizeOptions) -> Dataset:
    options, model = with_default_scheme(options, dataset), Model.of(dataset)
    if options.scheme == "none":
        return Dataset(dataset.properties, model.theta)
    scheme, leaves = _SCHEMES[str(options.scheme)], model.theta.flatten()
    nodes = select_nodes(model.decoder, options)
    if again := [node for node in nodes if node in model.theta and is_quantized(model.theta(node))]:
        notice(
            f"{len(again)} layers were quantized already; {options.scheme} is applied in its place"
        )
    for node in nodes:
        weight = leaves.get(f"{node}.weight") or leaves["token_embd.weight"]  # this unties a head
        leaves[f"{node}.weight"] = round_weight(weight, scheme.dtype, scheme.weights_per_channel)
        leaves.pop(f"{node}.q_input", None)
        if scheme.inputs_per is not None:
            quantizer = DynamicScaledQuantizer(dtype=scheme.dtype, per=scheme.inputs_per)
            leaves[f"{node}.q_input"] = quantizer
    return Dataset(dataset.properties, Theta(leaves))
