"""Gets the model to export, and the record of where it came from."""

from pathlib import Path

from sharktank_like.checkpoints.shapes import load_shapes
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.export import bundle
from sharktank_like.export.manifest import Origin
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.quantization.schemes import apply_scheme, with_default_scheme
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.types.dataset import Dataset


def prepare(source: Source, quantization: QuantizeOptions, folder: Path) -> tuple[Model, Origin]:
    """Loads and quantizes. A dataset that its source cannot give again is kept in `folder`."""
    dataset = load(source)
    quantization = with_default_scheme(quantization, dataset)
    quantized = apply_scheme(dataset, quantization)
    if isinstance(source, Dataset) or quantization.needs_calibration:
        quantized.save(folder / bundle.DATASET)
        kept = Dataset.load(folder / bundle.DATASET)
        return Model.of(kept), Origin(None, kept.fingerprint(), QuantizeOptions("none"))
    return Model.of(quantized), Origin(_name_of(source), dataset.fingerprint(), quantization)


def prepare_shapes(source: Source, quantization: QuantizeOptions) -> tuple[Model, Origin]:
    if quantization.needs_calibration:
        raise InputError("calibration needs the weights, so it cannot go with --shapes-only")
    dataset = load_shapes(source, quantization.scheme)
    quantization = with_default_scheme(quantization, dataset)
    name = None if isinstance(source, Dataset) else _name_of(source)
    return Model.of(apply_scheme(dataset, quantization)), Origin(name, None, quantization)


def _name_of(source: PathLike) -> str:
    path = Path(source).expanduser()
    return str(path.absolute()) if path.exists() else str(source)
