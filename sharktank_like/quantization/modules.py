"""`quantize_module`: applies a scheme to the linear layers of any torch module."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sharktank_like.bundle.quantize_options import ModuleQuantizeOptions
from sharktank_like.models.theta_linear import ThetaLinear
from sharktank_like.ops.checks import FLOATS
from sharktank_like.quantization.module_calibration import calibrate_module
from sharktank_like.quantization.module_examples import read_examples
from sharktank_like.quantization.module_layers import Leaves, LinearLayers, materialized
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.rounding import rounded_node
from sharktank_like.quantization.selection import choose_schemes, is_excluded
from sharktank_like.support.arguments import take_options
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice, track

_WEIGHTS_NAMED = 3


def quantize_module(
    model: nn.Module, scheme: str | None = None, *, calibration: Any = None, **flags: Any
) -> nn.Module:
    """Returns a copy of `model` for inference, with ThetaLinears for its linear layers.

    `calibration` gives example inputs: tensors, tuples of arguments or mappings of keywords.
    """
    (options,) = take_options({"scheme": scheme, **flags}, ModuleQuantizeOptions)
    return apply_module_scheme(model, options, calibration)


def with_default_module_scheme(
    options: ModuleQuantizeOptions, model: nn.Module
) -> ModuleQuantizeOptions:
    if options.scheme is not None:
        return options
    is_converted = any(isinstance(module, ThetaLinear) for module in model.modules())
    return replace(options, scheme="none" if is_converted else "fp8")


@torch.inference_mode(False)  # its tensors could not be used outside it
@torch.no_grad()
def apply_module_scheme(
    model: nn.Module,
    options: ModuleQuantizeOptions,
    calibration: Any = None,
    report: QuantizationReport | None = None,
) -> nn.Module:
    """`report` gets the fallbacks, and the errors of calibrated layers."""
    found, report = LinearLayers(model), report or QuantizationReport()
    options = with_default_module_scheme(options, model)
    _check_parameters(model)
    schemes = _choose(found, options)
    leaves = _rounded(found, schemes, options, calibration, report)
    for name, reason in found.left_alone.items():
        if options.rounds_layers and not is_excluded(name, options):
            report.fall_back(name, f"left as it is, since {reason}")
    for line in report.fallback_lines():
        notice(line)
    return found.copy_with({n: found.replacement(n, leaves[n], schemes[n]) for n in schemes})


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name} has no values yet; run the model once first")
        if not parameter.is_cpu:
            raise InputError(f"{name} is on {parameter.device}; load the model onto the CPU")
        if parameter.isnan().any():
            raise InputError(f"{name} holds NaN; the weights are damaged")


def _choose(found: LinearLayers, options: ModuleQuantizeOptions) -> dict[str, str]:
    """The layers to replace, each with the name of its scheme."""
    if options.rounds_layers and not found.layers:
        raise _nothing_to_quantize(found, "it has no linear layer that can be replaced")
    modules = [name for name, _ in found.model.named_modules(remove_duplicate=False)]
    chosen = choose_schemes(found.first_names, modules, options)
    rounded = {name: scheme for name, scheme in chosen.items() if scheme != "none"}
    if options.rounds_layers and not rounded:
        raise _nothing_to_quantize(found, "every linear layer is excluded")
    if again := sum(getattr(found.layers[name], "scheme", "none") != "none" for name in rounded):
        notice(f"{again} layers were quantized already, and are rounded again")
    if options.scheme != "none":
        return rounded
    return {
        name: scheme
        for name, scheme in chosen.items()
        # Our ops compute in f32, which would change a layer in f64.
        if name in rounded
        or (not isinstance(found.layers[name], ThetaLinear) and found.dtype(name) in FLOATS)
    }


def _rounded(
    found: LinearLayers,
    schemes: dict[str, str],
    options: ModuleQuantizeOptions,
    calibration: Any,
    report: QuantizationReport,
) -> dict[str, Leaves]:
    plan = {name: options.scheme_named(s) for name, s in schemes.items() if s != "none"}
    needy = {name: scheme for name, scheme in plan.items() if scheme.needs_calibration}
    leaves: dict[str, Leaves] = {}
    if needy:
        if calibration is None:
            raise InputError(
                f"{schemes[next(iter(needy))]} takes its scales from example inputs; "
                "give some with calibration=[...]"
            )
        examples = read_examples(calibration, options.calibration_samples)
        leaves.update(calibrate_module(found, needy, examples, report))
    elif calibration is not None or options.calibration_samples:
        notice(f"the scheme {options.scheme} needs no calibration, so none is done")
    plain = [name for name in schemes if name not in needy]
    for name in track(plain, "Rounding") if plan else plain:
        floats = found.float_leaves(name)
        leaves[name] = materialized(rounded_node(floats, plan[name]) if name in plan else floats)
    return leaves


def _nothing_to_quantize(found: LinearLayers, cause: str) -> InputError:
    parts = [f"nothing in this {type(found.model).__name__} can be quantized: {cause}"]
    for name, reason in list(found.left_alone.items())[:_WEIGHTS_NAMED]:
        parts.append(f"{name or 'the layer'} is left as it is, since {reason}")
    largest = sorted(found.model.named_parameters(), key=lambda item: -item[1].numel())
    if named := [f"{name} {list(weight.shape)}" for name, weight in largest[:_WEIGHTS_NAMED]]:
        parts.append(f"its largest weights are {', '.join(named)}")
    return InputError("; ".join([*parts, "the scheme 'none' takes it as it is"]))
