"""NVIDIA's ModelOpt. Its list of layers to skip is not read: the tensors tell the same."""

import functools

import torch

from sharktank_like.checkpoints.quantized import fp4, fp8, scales
from sharktank_like.checkpoints.quantized.modules import Reader, StoredModule
from sharktank_like.models.families.settings import Settings
from sharktank_like.types.fp4 import MX_BLOCK, NV_BLOCK
from sharktank_like.types.quantizers import MXFP4Quantizer, NVFP4Quantizer


def modelopt(config: Settings) -> Reader:
    read_linear, block = config.choice("quant_algo", _ALGORITHMS)
    if block:
        config.expect(group_size=block)
    config.expect(kv_cache_quant_algo="FP8")
    config.section("kv_cache_scheme").expect(num_bits=8, type="float")
    has_cache = "kv_cache_quant_algo" in config or "kv_cache_scheme" in config

    def read(module: StoredModule) -> None:
        read_linear(module)
        scales.read_cache_scales(module)
        if has_cache and module.name.endswith(".k_proj") and "q_cache" not in module:
            module.notices.append("no KV scales are stored, so the cache stays in floats")

    return read


def _read_fp8(module: StoredModule, is_static: bool) -> None:
    if fp8.read_weight(module, scales.PER_TENSOR if is_static else scales.PER_ROW):
        fp8.read_inputs(module, is_static)


def _read_nvfp4(module: StoredModule, rounds_inputs: bool) -> None:
    if not _has_fp4(module):
        return
    global_scale = fp4.take_global_scale(module, "weight_scale_2")
    module.leaves["weight"] = fp4.take_nvfp4(module, "weight", global_scale)
    if rounds_inputs:
        module.leaves["q_input"] = NVFP4Quantizer(
            scale=fp4.take_global_scale(module, "input_scale")
        )
    if "pre_quant_scale" in module:
        module.leaves["premul_input"] = module.leaves.pop("pre_quant_scale")


def _read_mxfp4(module: StoredModule, rounds_inputs: bool) -> None:
    if not _has_fp4(module):
        return
    module.leaves["weight"] = fp4.take_mxfp4(module, "weight")
    if rounds_inputs:
        module.leaves["q_input"] = MXFP4Quantizer()


def _has_fp4(module: StoredModule) -> bool:
    return "weight_scale" in module or module.holds("weight", [torch.uint8])


_ALGORITHMS: dict[str, tuple[Reader, int | None]] = {  # with the `group_size` that each must have
    "FP8": (functools.partial(_read_fp8, is_static=True), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (functools.partial(_read_fp8, is_static=False), None),
    "NVFP4": (functools.partial(_read_nvfp4, rounds_inputs=True), NV_BLOCK),
    "NVFP4_AWQ": (functools.partial(_read_nvfp4, rounds_inputs=True), NV_BLOCK),
    "W4A16_NVFP4": (functools.partial(_read_nvfp4, rounds_inputs=False), NV_BLOCK),
    "MXFP4": (functools.partial(_read_mxfp4, rounds_inputs=True), MX_BLOCK),
    "W4A16_MXFP4": (functools.partial(_read_mxfp4, rounds_inputs=False), MX_BLOCK),
}
