"""Turns a checkpoint or a torch module into a quantized IREE module, and validates it.

Names load when first used, so that running a bundle never imports torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sharktank_like import ops as ops
    from sharktank_like.building.bundles import build as build
    from sharktank_like.building.compiling import compile_bundle as compile_bundle
    from sharktank_like.building.exporting import export_bundle as export_bundle
    from sharktank_like.building.inspecting import inspect as inspect
    from sharktank_like.building.measuring import benchmark as benchmark
    from sharktank_like.building.measuring import perplexity as perplexity
    from sharktank_like.building.modules import build_module as build_module
    from sharktank_like.building.validating import validate_bundle as validate_bundle
    from sharktank_like.checkpoints.sources import load as load
    from sharktank_like.quantization.module_datasets import load_module as load_module
    from sharktank_like.quantization.module_datasets import to_dataset as to_dataset
    from sharktank_like.quantization.modules import quantize_module as quantize_module
    from sharktank_like.quantization.schemes import quantize as quantize
    from sharktank_like.quantization.sensitivity import sensitivity as sensitivity
    from sharktank_like.runtime.llm import LLM as LLM
    from sharktank_like.runtime.module import CompiledModule as CompiledModule
    from sharktank_like.support.errors import InputError as InputError
    from sharktank_like.support.errors import ValidationError as ValidationError
    from sharktank_like.types.dataset import Dataset as Dataset
    from sharktank_like.types.planar import PlanarQuantizedTensor as PlanarQuantizedTensor
    from sharktank_like.types.quantizers import DynamicScaledQuantizer as DynamicScaledQuantizer
    from sharktank_like.types.quantizers import StaticScaledQuantizer as StaticScaledQuantizer
    from sharktank_like.types.tensors import PrimitiveTensor as PrimitiveTensor
    from sharktank_like.types.theta import Theta as Theta
    from sharktank_like.validation.layer import validate_layer as validate_layer

_HOMES = {
    "CompiledModule": "runtime.module",
    "Dataset": "types.dataset",
    "DynamicScaledQuantizer": "types.quantizers",
    "InputError": "support.errors",
    "LLM": "runtime.llm",
    "PlanarQuantizedTensor": "types.planar",
    "PrimitiveTensor": "types.tensors",
    "StaticScaledQuantizer": "types.quantizers",
    "Theta": "types.theta",
    "ValidationError": "support.errors",
    "benchmark": "building.measuring",
    "build": "building.bundles",
    "build_module": "building.modules",
    "compile_bundle": "building.compiling",
    "export_bundle": "building.exporting",
    "inspect": "building.inspecting",
    "load": "checkpoints.sources",
    "load_module": "quantization.module_datasets",
    "perplexity": "building.measuring",
    "quantize": "quantization.schemes",
    "quantize_module": "quantization.modules",
    "sensitivity": "quantization.sensitivity",
    "to_dataset": "quantization.module_datasets",
    "validate_bundle": "building.validating",
    "validate_layer": "validation.layer",
}

__all__ = [*_HOMES, "ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
