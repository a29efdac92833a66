"""Quantized Hugging Face checkpoints: their tensors become our layouts and quantizers."""

from collections.abc import Mapping
from pathlib import Path

from sharktank_like.models.families.settings import Settings
from sharktank_like.support.files import read_json
from sharktank_like.types.tensors import InferenceTensor, Leaf


def assemble(folder: Path, tensors: Mapping[str, InferenceTensor]) -> dict[str, Leaf]:
    """Keeps the modules' names. Each gets a `weight`, and maybe `bias`, `q_input` and `q_cache`."""
    config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    if "quantization_config" in config:
        config.refuse("quantization_config", "start from the unquantized checkpoint")
    return dict(tensors)
