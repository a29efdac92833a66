"""Gets a torch module ready for export: quantized, with its example and where it came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from sharktank_like.building.origin import name_of_source, names_of_adapters
from sharktank_like.bundle.folder import DATASET, Bundle
from sharktank_like.bundle.manifest import Origin
from sharktank_like.bundle.module_options import ModuleOptions
from sharktank_like.bundle.quantize_options import ModuleQuantizeOptions, QuantizeOptions
from sharktank_like.checkpoints.hf.modules import HubModule, load_hub_module, load_hub_tokenizer
from sharktank_like.export.graphs.modules import Example
from sharktank_like.quantization.module_datasets import load_module, to_dataset
from sharktank_like.quantization.modules import apply_module_scheme, with_default_module_scheme
from sharktank_like.quantization.samples import TextReader, samples_for
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import SCHEME, Dataset
from sharktank_like.validation.reference import MissingSourceError

_FILE_OPTIONS: dict[str, Any] = {"calibration": None, "calibration_length": None}


@dataclass(frozen=True)
class ModuleSource:
    module: torch.nn.Module
    """Quantized, and in eval mode."""
    example: Example
    dynamic_shapes: Any
    name: str
    scheme: str
    origin: Origin
    hub_source: str | None = None


def prepare_module(
    model: torch.nn.Module,
    example: Example,
    dynamic_shapes: Any,
    options: ModuleQuantizeOptions,
    calibration: Any,
    folder: Path,
) -> ModuleSource:
    options = with_default_module_scheme(options, model)
    if options.needs_calibration and calibration is None:
        notice("it is calibrated on the one example; for better scales, give calibration=[...]")
        calibration = [example.by_name(model) if example.kwargs else example.args]
    module = apply_module_scheme(model, options, calibration)
    return ModuleSource(
        module, example, dynamic_shapes, type(model).__name__, *_keep(module, folder)
    )


def prepare_hub_module(
    source: PathLike,
    adapters: Sequence[PathLike],
    own: ModuleOptions,
    max_seq_len: int | None,
    given: QuantizeOptions,
    folder: Path,
) -> ModuleSource:
    options = ModuleQuantizeOptions(**vars(given) | _FILE_OPTIONS)
    found = load_hub_module(source, own.submodule, max_seq_len=max_seq_len, lora=adapters)
    options, name = with_default_module_scheme(options, found.module), name_of_source(source)
    if options.needs_calibration:
        examples = _text_examples(source, adapters, found, given)
        module = apply_module_scheme(found.module, options, examples)
        scheme, origin = _keep(module, folder)
    else:
        if given.calibration is not None:
            notice(f"the scheme {options.scheme} needs no calibration, so none is done")
        module, scheme = apply_module_scheme(found.module, options), str(options.scheme)
        fingerprint = to_dataset(found.module).fingerprint()
        origin = Origin(name, fingerprint, QuantizeOptions(**vars(options)))
    example, origin = Example((), found.kwargs), replace(origin, lora=names_of_adapters(adapters))
    return ModuleSource(module, example, found.dynamic_shapes, found.name, scheme, origin, name)


def find_module(
    bundle: Bundle, model: torch.nn.Module | None, adapters: Sequence[PathLike] = ()
) -> torch.nn.Module:
    """The module that a bundle was made from. `model` gives the code, if no source does."""
    interface, origin = bundle.require_torch_module(), bundle.manifest.origin
    if model is None:
        remedy = "in Python, give it as `validate_bundle(bundle, model=...)`"
        if interface.source is None:
            raise MissingSourceError(f"a bundle does not hold its module's code; {remedy}")
        try:
            lora = adapters or origin.lora
            model = load_hub_module(interface.source, interface.submodule, lora=lora).module
        except InputError as error:
            raise MissingSourceError(
                f"the bundle's source is not at hand ({error}); {remedy}"
            ) from None
        if origin.source and to_dataset(model).fingerprint() != origin.fingerprint:
            named = " with ".join(map(str, (origin.source, *lora)))
            raise InputError(f"{named} has changed since the bundle was made from it")
    if origin.source is None:
        return load_module(model, bundle.folder / DATASET)
    return apply_module_scheme(model, ModuleQuantizeOptions(**vars(origin.quantization)))


def _keep(module: torch.nn.Module, folder: Path) -> tuple[str, Origin]:
    """For weights that no source can give again."""
    dataset = to_dataset(module)
    dataset.save(folder / DATASET)
    fingerprint = Dataset.load(folder / DATASET).fingerprint()
    return dataset.properties[SCHEME], Origin(None, fingerprint, QuantizeOptions("none"))


def _text_examples(
    source: PathLike, adapters: Sequence[PathLike], found: HubModule, options: QuantizeOptions
) -> list[Mapping[str, Any]]:
    others = [name for name in found.kwargs if name.endswith(("_values", "_features"))]
    if others or "input_ids" not in found.kwargs:
        raise InputError(
            f"{found.name} does not take text alone, so a text cannot calibrate it; give "
            "`stl.build_module` example inputs as `calibration`"
        )
    if options.calibration is None:
        raise InputError(
            f"{found.name} cannot write its own samples, as our decoders do; "
            "give a text or JSON Lines file with --calibration FILE"
        )
    context = found.dynamic_shapes["input_ids"][1].max
    reader = TextReader(load_hub_tokenizer(source, adapters), context, found.vocabulary_size)
    examples: list[Mapping[str, Any]] = []
    for tokens in samples_for(reader, options):
        ids = torch.tensor([tokens])
        examples.append({n: ids for n in ("input_ids", "decoder_input_ids") if n in found.kwargs})
    return examples
