"""`--tune`: goes on from a scheme's best methods, with the whole model's KL divergence in view."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from sharktank_like.bundle.quantize_options import OWN_LENGTH
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.calibration import Calibration, calibrate
from sharktank_like.quantization.distilling import Teacher, distill
from sharktank_like.quantization.fisher import Guidance
from sharktank_like.quantization.own_samples import write_samples
from sharktank_like.quantization.passes import fast_dtype
from sharktank_like.quantization.progress import Progress
from sharktank_like.quantization.report import QuantizationReport, TuningStage
from sharktank_like.support.reporting import logger
from sharktank_like.types.theta import Theta

_OWN_SAMPLES = 32
_HELD_OUT = 8
"""One of this many samples only judges the results."""


@torch.no_grad()
def tune(
    model: Model, calibration: Calibration, report: QuantizationReport, progress: Progress
) -> Theta:
    """Each stage replaces the result so far only if it does better on the held-out samples."""
    length = min(OWN_LENGTH, max(map(len, calibration.samples)))
    own = progress.kept_json("own", lambda: write_samples(model, _OWN_SAMPLES, length, seed=1))
    (given, given_held), (own, own_held) = _split(calibration.samples), _split(own)
    judge, samples = Teacher(model, given_held + own_held, torch.float32), given + own

    def improves(name: str, theta: Theta) -> bool:
        kl = progress.kept_json(f"KL after {name}", lambda: judge.kl_of(theta))
        stage = TuningStage(name, kl, all(kl < earlier.kl for earlier in report.tuning))
        logger.info("Held-out KL after %s", stage)
        report.tuning.append(stage)
        return stage.is_kept

    layers = QuantizationReport()
    best = calibrate(model, replace(calibration, samples=given), layers, progress.within("methods"))
    improves("the best methods", best)

    guidance = Guidance(model, calibration.plan, samples, progress.within("guidance"))
    guided, guided_layers = (
        replace(calibration, samples=samples, guidance=guidance),
        QuantizationReport(),
    )
    theta = calibrate(model, guided, guided_layers, progress.within("guided"))
    if improves("guided rounding", theta):
        best, layers = theta, guided_layers

    teacher, kl = Teacher(model, samples, fast_dtype()), min(stage.kl for stage in report.tuning)
    student = replace(model, theta=best)
    theta = distill(student, calibration.plan, teacher, kl, progress.within("scales"))
    report.add(layers.to_json())
    report.calibration_tokens = layers.calibration_tokens
    return theta if improves("tuned scales", theta) else best


def _split(samples: Sequence[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """Those to learn from, and those to hold out."""
    learned = [tokens for number, tokens in enumerate(samples, 1) if number % _HELD_OUT]
    return learned, list(samples[_HELD_OUT - 1 :: _HELD_OUT])
