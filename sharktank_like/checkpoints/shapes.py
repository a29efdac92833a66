"""A model with shapes and no values, from its config alone."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.folder import (
    lasting_options,
    read_config,
    read_generation,
    translate,
)
from sharktank_like.checkpoints.quantized import quantization_in
from sharktank_like.checkpoints.sources import Source, load, name_of
from sharktank_like.models.decoder import Model
from sharktank_like.models.families.translation import Translation, pattern_of
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike
from sharktank_like.support.flags import FLOAT_TYPES
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.dtypes import parse_dtype
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import PrimitiveTensor
from sharktank_like.types.theta import Theta

_DTYPES = {name: parse_dtype(name) for name in FLOAT_TYPES}


def load_shapes(source: Source, scheme: str | None) -> Dataset:
    """Takes a `config.json`, its folder or a hub name. Other sources have their shapes at hand."""
    if isinstance(source, Dataset) or (path := _find_config(source)) is None:
        return load(source)
    config = read_config(path)
    if quantization_in(config) is not None:
        if scheme in (None, "none"):
            raise InputError(
                f"{path} describes quantized weights, but only the tensors tell which; "
                "name the --scheme to plan with"
            )
        notice(f"the shapes are those of the scheme {scheme}, not of the config's quantization")
    dtype = config.choice(config.spelling("dtype", "torch_dtype"), _DTYPES, "bfloat16")
    translation = translate(config)
    theta = _placeholders(translation, dtype)
    model = Model(translation.decoder, theta, None, *read_generation(path))
    return replace(
        model, name=name_of(source), source_config=lasting_options(config.given)
    ).to_dataset()


def _find_config(source: PathLike) -> Path | None:
    path = as_path(source, "the source")
    if hub.is_name(source):
        return hub.download(str(source), weights=False) / "config.json"
    if (path / "config.json").exists():
        return path / "config.json"
    return path if path.suffix == ".json" else None


def _placeholders(translation: Translation, dtype: torch.dtype) -> Theta:
    leaves = {}
    for name, node in translation.decoder.nodes().items():
        has_weight = name != "output" or not translation.tied
        has_bias = pattern_of(name) in translation.biased
        for key, slot in node.slots().items():
            if slot.shape and {"weight": has_weight, "bias": has_bias}.get(key):
                leaves[f"{name}.{key}"] = PrimitiveTensor(Plane(slot.shape, dtype, _no_values))
    return Theta(leaves)


def _no_values() -> NoReturn:
    raise InputError("this needs the weights' values, and --shapes-only has none")
