"""`quantize`: applies a scheme to a model's linear layers."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.scheme_catalog import split_name
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.allocation import allocate, check_target, costs_at_4_bits
from sharktank_like.quantization.calibration import Calibration, calibrate
from sharktank_like.quantization.plain import cleared_for, round_on_demand
from sharktank_like.quantization.progress import Progress, resumable
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.samples import read_samples, with_fewer_samples
from sharktank_like.quantization.selection import plan_schemes
from sharktank_like.quantization.tuning import tune
from sharktank_like.support.arguments import Lora, take_options
from sharktank_like.support.errors import InputError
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
    if options.target_bits is not None:
        return replace(options, scheme="awq+gptq")
    return replace(options, scheme="none" if is_quantized(dataset.root_theta) else "fp8")


def is_quantized(theta: Theta) -> bool:
    return not all(isinstance(leaf, PrimitiveTensor) for leaf in theta.flatten().values())


def apply_scheme(
    dataset: Dataset,
    options: QuantizeOptions,
    report: QuantizationReport | None = None,
    job: ExitStack | None = None,
) -> Dataset:
    """Fills in `report`. Tuning's progress is kept until `job`, which saves the result, ends."""
    options, model = with_default_scheme(options, dataset), Model.of(dataset)
    plan, report = plan_schemes(model.decoder, options), report or QuantizationReport()
    model = replace(model, theta=cleared_for(plan, model.theta))
    if options.needs_calibration:
        with ExitStack() as own_job:
            theta, options = _calibrated(model, options, report, job or own_job)
    else:
        if options.calibration or options.calibration_samples or options.calibration_length:
            notice(f"the scheme {options.scheme} needs no calibration, so none is done")
        theta = round_on_demand(model, plan, report)
    for line in report.fallback_lines():
        notice(line)
    applied = {SCHEME: _applied_name(options)} if plan and options.scheme != "none" else {}
    quantized = Dataset(dataset.properties | applied, theta)
    report.bytes_before, report.bytes_after = dataset.nbytes, quantized.nbytes
    return quantized


def _calibrated(
    model: Model, options: QuantizeOptions, report: QuantizationReport, job: ExitStack
) -> tuple[Theta, QuantizeOptions]:
    """Also returns the options with the recipe for `target_bits` in its place."""
    if options.tune or options.target_bits is not None:
        options = with_fewer_samples(options)
    if options.target_bits is not None:
        check_target(model, options)
    progress = job.enter_context(resumable(model, options)) if options.tune else Progress()
    try:
        samples = progress.kept_json("samples", lambda: read_samples(model, options))
        if options.target_bits is not None:
            costs = progress.kept_json("costs", lambda: costs_at_4_bits(model, options, samples))
            options, report.recipe = allocate(model, options, costs)
        calibration = Calibration(
            plan_schemes(model.decoder, options), samples, options.quantize_kv
        )
        if options.tune:
            return tune(model, calibration, report, progress), options
        return calibrate(model, calibration, report), options
    except InputError:  # the same inputs would fail again
        progress.discard()
        raise


def _applied_name(options: QuantizeOptions) -> str:
    """With the methods that tuning has added."""
    name = str(options.scheme)
    if not options.tune:
        return name
    methods = options.scheme_named(name).balancing, "gptq"
    return "+".join([*filter(None, methods), split_name(name)[1]])
