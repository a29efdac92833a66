"""`validate_bundle`: checks a bundle where it lies, and notes the result in it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sharktank_like.building.readme import write_readme
from sharktank_like.bundle.folder import Bundle
from sharktank_like.runtime.devices import Placement
from sharktank_like.runtime.llm import Prompt
from sharktank_like.support.arguments import Lora, as_paths, as_switch
from sharktank_like.support.errors import InputError, ValidationError
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.validation.report import Report
from sharktank_like.validation.self_check import SelfCheck, check_by_itself

if TYPE_CHECKING:
    import torch

    from sharktank_like.checkpoints.sources import Source


def validate_bundle(
    bundle: PathLike,
    *,
    dataset: "Source | None" = None,
    lora: Lora = None,
    model: "torch.nn.Module | None" = None,
    prompt: Prompt | None = None,
    self_check: bool = False,
    device: str | None = None,
    threads: int | None = None,
) -> Report:
    """Compares with eager torch on `dataset`, or else on the bundle's source.

    `lora` is merged into `dataset`, or else stands in for the bundle's own adapters.
    For a torch module's bundle, `model` gives the code, and the bundle's dataset the weights.
    With `self_check`, or if that source is gone, it compares with what validation recorded.
    A failure raises `ValidationError`.
    """
    self_check, placement = as_switch(self_check, "self_check"), Placement(device, threads)
    opened, adapters = Bundle(bundle), as_paths(lora, "lora")
    opened.require_compiled()
    if model is not None:
        opened.require_torch_module()
        if adapters:
            raise InputError(
                "`model` is taken as it is, so merge the adapter first and give no `lora`"
            )
    if opened.manifest.interface and (dataset is not None or prompt is not None):
        raise InputError(
            f"{opened.folder} holds a torch module, which is validated on its own example and "
            "weights: give no --dataset or prompt"
        )
    if not self_check:
        report = _against_eager(opened, dataset, adapters, model, prompt, placement)
    elif dataset is None and model is None and prompt is None and not adapters:
        report = check_by_itself(opened, placement)
    else:
        raise InputError("--self-check repeats the bundle's own calls: give no reference or prompt")
    if not report.passed:
        raise ValidationError(f"{opened.folder} failed validation", report)
    return report


def _against_eager(
    bundle: Bundle,
    dataset: "Source | None",
    adapters: Sequence[PathLike],
    model: "torch.nn.Module | None",
    prompt: Prompt | None,
    placement: Placement,
) -> Report:
    # These import torch, which a self-check does without.
    from sharktank_like.validation.bundles import validate_and_record
    from sharktank_like.validation.reference import MissingSourceError, find_reference
    from sharktank_like.validation.scenario import choose_prompt

    try:
        if bundle.manifest.interface is None:
            tokens = choose_prompt(bundle, prompt)
            reference = find_reference(bundle, dataset, adapters)
            report, record = validate_and_record(bundle, reference, tokens, placement)
        else:
            from sharktank_like.building.modules import validate_again

            report, record = validate_again(bundle, model, placement, adapters)
    except MissingSourceError as error:
        if prompt is not None or adapters or SelfCheck.read(bundle) is None:
            raise
        notice(f"{error}. Without it, the bundle checks itself")
        return check_by_itself(bundle, placement)
    # Another reference's failure may be its own.
    if report.passed or (dataset is None and model is None and not adapters):
        try:
            record.save(bundle)
            write_readme(bundle)
        except OSError as error:
            notice(f"the result is not kept in the bundle: {error}")
    return report
