"""Finds the dataset to validate a bundle against."""

from collections.abc import Sequence

from sharktank_like.bundle.folder import DATASET, Bundle
from sharktank_like.checkpoints.sources import Source, load
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.schemes import apply_scheme, is_quantized
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer
from sharktank_like.types.dataset import Dataset

_REMEDY = "name the reference with --dataset"
_FIRST_TOKENIZER_FIELDS = ("definition", "chat_template", "special_tokens")


class MissingSourceError(InputError):
    pass


def find_reference(
    bundle: Bundle, source: Source | None, adapters: Sequence[PathLike] = ()
) -> Model:
    """Never the bundle's own parameters: a fault in repacking them must show.

    `adapters` are merged into `source`. Without one, they stand in for the bundle's own.
    """
    origin = bundle.manifest.origin
    if source is not None:
        dataset = load(source, lora=adapters)
        if origin.lora and not adapters and dataset.fingerprint() != origin.fingerprint:
            notice(
                f"the bundle has {', '.join(origin.lora)} merged in; if the reference is only the "
                "base, add --lora"
            )
        if origin.source is None and dataset.fingerprint() != origin.fingerprint:
            notice(
                f"the reference is taken as it is, and is not the bundle's own {DATASET}; "
                "calibration is never done again"
            )
        if not origin.quantization.rounds_layers or is_quantized(dataset.root_theta):
            return Model.of(dataset)
        notice(f"the reference is quantized with {origin.quantization.scheme}, as the bundle was")
        return Model.of(apply_scheme(dataset, origin.quantization))

    if adapters and origin.source is None:
        raise InputError(f"the bundle's own {DATASET} takes no --lora; {_REMEDY}")
    source = origin.source or bundle.folder / DATASET
    lora = adapters or (origin.lora if origin.source else ())
    try:
        dataset = load(source, lora=lora)
    except InputError as error:
        raise MissingSourceError(
            f"the bundle's source is not at hand ({error}); {_REMEDY}"
        ) from None
    forms = (dataset, _as_the_bundle_read_it(dataset, bundle))
    if not any(form.fingerprint() == origin.fingerprint for form in forms):
        named = " with ".join(map(str, (source, *lora)))
        raise InputError(f"{named} has changed since the bundle was made from it; {_REMEDY}")
    return Model.of(apply_scheme(dataset, origin.quantization))


def _as_the_bundle_read_it(dataset: Dataset, bundle: Bundle) -> Dataset:
    """Release 0.1 read tokenizers and end tokens otherwise, and its fingerprints cover them."""
    tokenizer = Tokenizer.from_folder(bundle.folder)
    properties = {
        "config": dataset.properties.get("config"),
        "tokenizer": tokenizer
        and {key: getattr(tokenizer, key) for key in _FIRST_TOKENIZER_FIELDS},
        "end_tokens": list(bundle.manifest.end_tokens),
    }
    return Dataset(properties, dataset.root_theta)
