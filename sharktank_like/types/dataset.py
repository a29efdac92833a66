"""Dataset: a Theta and its properties, and the one `.irpa` file that stores both."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from sharktank_like.support import irpa
from sharktank_like.support.arguments import as_path, wrong_type
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike, parse_json_object
from sharktank_like.support.reporting import track
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.quantizers import (
    BlockQuantizer,
    DynamicScaledQuantizer,
    MXFP4Quantizer,
    NVFP4Quantizer,
    StaticScaledQuantizer,
)
from sharktank_like.types.tensors import Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta, Transform

FORMAT_VERSION = 1
INDEX_ENTRY = "__sharktank_like_dataset__"
NAME, SCHEME = "model_name", "quantization_scheme"
"""Properties that only describe a model."""
TORCH_MODULE = "torch_module"
"""The property of a dataset that holds a torch module's tensors, and no decoder."""

_KINDS: dict[str, type[Leaf]] = {
    "primitive": PrimitiveTensor,
    "planar": PlanarQuantizedTensor,
    "dynamic_quantizer": DynamicScaledQuantizer,
    "static_quantizer": StaticScaledQuantizer,
    "block_quantizer": BlockQuantizer,
    "mxfp4_quantizer": MXFP4Quantizer,
    "nvfp4_quantizer": NVFP4Quantizer,
}


class Dataset:
    """`properties` holds JSON values; a model's are its config, tokenizer and end tokens."""

    def __init__(self, properties: Mapping[str, Any], root_theta: Theta) -> None:
        if not isinstance(root_theta, Theta):
            raise InputError(f"root_theta must be a Theta, not a {type(root_theta).__name__}")
        try:
            self.properties = dict(properties)
        except (TypeError, ValueError):
            raise wrong_type("properties", "a dict", properties) from None
        self.root_theta = root_theta

    @classmethod
    def load(cls, path: PathLike) -> "Dataset":
        """Opens a file that `save` wrote. Tensors are memory-mapped."""
        entries = irpa.read(as_path(path, "path"))
        if INDEX_ENTRY not in entries:
            raise InputError(
                f"{path} is a parameter archive, but not a sharktank-like dataset; "
                "sharktank_like.load opens sharktank's own as well"
            )
        index = parse_json_object(entries[INDEX_ENTRY].read().tobytes(), f"the index of {path}")
        if index.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {index.get('format_version')}, and this release "
                f"reads version {FORMAT_VERSION}; upgrade sharktank-like"
            )
        try:
            leaves = {n: _read_leaf(n, record, entries) for n, record in index["leaves"].items()}
            return cls(index["properties"], Theta(leaves))
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"the index of {path} is damaged: {error!r}") from None

    def save(self, path: PathLike) -> None:
        """Writes one tensor at a time, under a temporary name until the file is whole."""
        irpa.write(as_path(path, "path"), entries_of(self), "Writing the dataset")

    def transform(self, *transforms: Transform) -> "Dataset":
        """Applies `Theta.transform` in place, and returns this dataset."""
        self.root_theta = self.root_theta.transform(*transforms)
        return self

    def fingerprint(self) -> str:
        """A hash of everything that `save` would write, but the name, which a move changes."""
        digest = hashlib.sha256()
        unnamed = Dataset({k: v for k, v in self.properties.items() if k != NAME}, self.root_theta)
        for entry in track(entries_of(unnamed), "Reading the weights"):
            digest.update(f"{entry.name} {entry.type}".encode())
            digest.update(entry.read().data)
        return digest.hexdigest()

    @property
    def nbytes(self) -> int:
        return self.root_theta.nbytes

    def __repr__(self) -> str:
        return f"Dataset with the properties {list(self.properties)}\n{self.root_theta}"


def entries_of(dataset: Dataset) -> list[irpa.Entry]:
    leaves, entries = {}, []
    for name, leaf in dataset.root_theta.flatten().items():
        stored = {key: name if key == "data" else f"{name}.{key}" for key in leaf.planes}
        leaves[name] = {"kind": _kind_of(leaf), "planes": stored, **leaf.to_record()}
        entries += [plane.to_entry(stored[key]) for key, plane in leaf.planes.items()]
    index = {"format_version": FORMAT_VERSION, "properties": dataset.properties, "leaves": leaves}
    try:
        text = json.dumps(index)
    except TypeError as error:
        raise InputError(f"a dataset's properties must be JSON values: {error}") from None
    return [irpa.Entry.of_text(INDEX_ENTRY, text), *entries]


def _kind_of(leaf: Leaf) -> str:
    for kind, leaf_class in _KINDS.items():
        if type(leaf) is leaf_class:
            return kind
    raise InputError(f"{leaf.name} is a {type(leaf).__name__}, which a dataset cannot store")


def _read_leaf(name: str, record: Mapping[str, Any], entries: Mapping[str, irpa.Entry]) -> Leaf:
    for stored in record["planes"].values():
        if stored not in entries:
            raise InputError(f"{stored} is in the dataset's index, but its data is missing")
    planes = {key: Plane.from_entry(entries[stored]) for key, stored in record["planes"].items()}
    return _KINDS[record["kind"]].from_record(record, planes, name)
