"""Quantized Hugging Face checkpoints: their tensors become our layouts and quantizers."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sharktank_like.checkpoints.quantized import compressed, eetq, fp4, fp8, gptq, modelopt
from sharktank_like.checkpoints.quantized.modules import Reader, read_modules
from sharktank_like.models.families.settings import Settings
from sharktank_like.support.files import read_json
from sharktank_like.types.tensors import InferenceTensor, Leaf

_METHODS: dict[str, Callable[[Settings], Reader]] = {
    "awq": gptq.awq,
    "compressed-tensors": compressed.compressed_tensors,
    "eetq": eetq.eetq,
    "fbgemm_fp8": fp8.fbgemm,
    "fp8": fp8.plain,
    "gptq": gptq.gptq,
    "modelopt": modelopt.modelopt,
    "mxfp4": fp4.gpt_oss,
    "quark": fp8.quark,
}
CONFIG_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
"""Where older checkpoints describe their quantization, and the method that each implies."""


def assemble(folder: Path, tensors: Mapping[str, InferenceTensor]) -> dict[str, Leaf]:
    """Keeps the modules' names. Each gets a `weight`, and maybe `bias`, `q_input` and `q_cache`."""
    reader = find_reader(folder)
    if reader is None:
        return dict(tensors)
    leaves = read_modules(tensors, reader, f"the weights in {folder} do not fit their quantization")
    gptq.move_activation_scales(leaves)
    return leaves


def quantization_in(config: Settings) -> Settings | None:
    """A multimodal checkpoint may have it in the config of its language model."""
    owners = config, config.section("text_config")
    return next((c.section(key) for c in owners for key in CONFIG_KEYS if key in c), None)


def find_reader(folder: Path) -> Reader | None:
    """Refuses a method or an option that we cannot read, from the config alone."""
    config = Settings(read_json(folder / "config.json"), str(folder / "config.json"))
    if (section := quantization_in(config)) is not None:
        return section.choice("quant_method", _METHODS)(section)
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            side = Settings(read_json(folder / name), str(folder / name))
            section = side.section("quantization") if "quantization" in side else side
            return section.choice("quant_method", _METHODS, method)(section)
    return None
