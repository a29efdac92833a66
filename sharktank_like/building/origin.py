"""Gets the model to export, and the record of where it came from."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sharktank_like.building.steps import Steps
from sharktank_like.bundle import folder as bundle
from sharktank_like.bundle.manifest import Origin
from sharktank_like.bundle.quantize_options import BitsRecipe, QuantizeOptions
from sharktank_like.checkpoints.lora.bases import split_source
from sharktank_like.checkpoints.shapes import load_shapes
from sharktank_like.checkpoints.sources import Source, with_adapters
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.report import QuantizationReport
from sharktank_like.quantization.schemes import apply_scheme, with_default_scheme
from sharktank_like.support import records
from sharktank_like.support.arguments import Lora
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.outputs import refuse_overwriting
from sharktank_like.types.dataset import NAME, Dataset


def prepare(
    source: Source,
    dataset: Dataset,
    quantization: QuantizeOptions,
    steps: Steps,
    job: ExitStack,
    adapters: Sequence[PathLike] = (),
) -> tuple[Model, Origin, BitsRecipe | None]:
    """Quantizes what `source` loaded as. A result that it cannot give again stays in the bundle."""
    lora = names_of_adapters(adapters)
    quantization, fingerprint = with_default_scheme(quantization, dataset), dataset.fingerprint()
    if not isinstance(source, Dataset) and not quantization.needs_calibration:
        origin = Origin(name_of_source(source), fingerprint, quantization, lora)
        return Model.of(apply_scheme(dataset, quantization)), origin, None

    path = steps.folder / bundle.DATASET

    def quantize() -> dict[str, Any]:
        apply_scheme(dataset, quantization, report := QuantizationReport(), job).save(path)
        recipe = report.recipe and records.to_json(report.recipe)
        return {"fingerprint": Dataset.load(path).fingerprint(), "recipe": recipe}

    file = quantization.needs_calibration and quantization.calibration
    samples = file and bundle.digest_of(Path(file))
    inputs = fingerprint, dataset.properties.get(NAME), quantization, samples
    kept = steps.run("Quantizing", inputs, quantize)
    origin = Origin(None, kept["fingerprint"], QuantizeOptions("none"), lora)
    recipe = kept["recipe"] and records.from_json(BitsRecipe, kept["recipe"], bundle.STEPS)
    return Model.of(Dataset.load(path)), origin, recipe


def prepare_shapes(
    source: Source, quantization: QuantizeOptions, adapters: Sequence[PathLike] = ()
) -> tuple[Model, Origin]:
    if quantization.needs_calibration:
        raise InputError("calibration needs the weights, so it cannot go with --shapes-only")
    dataset = with_adapters(load_shapes(source, quantization.scheme), adapters)
    quantization = with_default_scheme(quantization, dataset)
    name = None if isinstance(source, Dataset) else name_of_source(source)
    origin = Origin(name, None, quantization, names_of_adapters(adapters))
    return Model.of(apply_scheme(dataset, quantization)), origin


def split_inputs(source: Source, lora: Lora, output: Path) -> tuple[Source, Sequence[PathLike]]:
    """The base and its adapters, none of which `output` may overwrite."""
    base, adapters = split_source(source, lora)
    for given in (base, *adapters):
        if not isinstance(given, Dataset):
            refuse_overwriting(given, output)
    return base, adapters


def names_of_adapters(adapters: Sequence[PathLike]) -> tuple[str, ...]:
    return tuple(map(name_of_source, adapters))


def name_of_source(source: PathLike) -> str:
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else str(source)
