"""Gets the model to export, and the record of where it came from."""

from pathlib import Path

from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.export import bundle
from sharktank_like.export.manifest import Origin
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.quantization.schemes import apply_scheme, with_default_scheme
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
    path = Path(source).expanduser()
    name = str(path.absolute()) if path.exists() else str(source)
    return Model.of(quantized), Origin(name, dataset.fingerprint(), quantization)
