"""Writes tests/fixtures with the producers that are too heavy to be test dependencies.

Install them with `pip install --no-deps --target DIR`, and run this with DIR on PYTHONPATH:
auto-gptq 0.7.1, autoawq 0.2.7.post3, nvidia-modelopt 0.49.0, amd-quark 0.13, torchao 0.18.0 and
amdsharktank 3.9.0. Each folder's `expected.pt` holds the producer's own results, by our names.
"""

import functools
import importlib
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import gguf
import safetensors.torch
import torch

from benchmarks.write_gguf import finish, write_gguf
from tests.helpers import FIXTURES, random_tokens, reference_model, write_llama
from tests.quantized import PROBE, SMALL_LLAMA, random_blocks

SCRATCH = tempfile.TemporaryDirectory()
SAMPLED = {
    "blk.0.attn_k": "model.layers.0.self_attn.k_proj",
    "blk.0.ffn_down": "model.layers.0.mlp.down_proj",
}


def float_model():
    folder = write_llama(Path(SCRATCH.name, "llama"), **SMALL_LLAMA)  # Quark reads it again
    return reference_model(folder).requires_grad_(False)


def import_alone(name):
    """Skips the `__init__` of the packages above it, which need an older transformers."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        spec = importlib.util.find_spec(".".join(parts[:end]))
        sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))
    return importlib.import_module(name)


def choose_groups(weight, bits, index, symmetric):
    """Scales and zero points, [outputs, groups], and the weight rounded with them."""
    groups = torch.stack([weight[:, index == number] for number in index.unique()], 1)
    low, high = groups.amin(-1), groups.amax(-1)
    spread = 2 * groups.abs().amax(-1) if symmetric else high - low
    scale = (spread / (2**bits - 1)).half().float()
    zero = torch.full_like(scale, 2 ** (bits - 1)) if symmetric else (-low / scale).round()
    zero = zero.clamp(1, 2**bits - 1)
    codes = (weight / scale[:, index] + zero[:, index]).round().clamp(0, 2**bits - 1)
    return scale, zero, (codes - zero[:, index]) * scale[:, index]


def write_by_layer(folder, pack, config):
    model = float_model()
    for name, layer in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, pack(layer))
    state = {k: v.half() if v.is_floating_point() else v for k, v in model.state_dict().items()}
    del state["lm_head.weight"]
    model.config.quantization_config = config
    model.config.save_pretrained(folder)
    contiguous = {name: tensor.contiguous() for name, tensor in state.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors")
    return {node: model.get_submodule(name) for node, name in SAMPLED.items()}


def decode_by_running(layers):
    for layer in layers.values():
        layer.half().bias = None
    return {
        f"{node}.weight": layer(torch.eye(layer.scales.shape[0] * 32).half()[None])[0].T.clone()
        for node, layer in layers.items()
    }


def write_gptq(folder, bits, symmetric=False, reordered=False):
    packed_linear = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(layer):
        order = (torch.randperm if reordered else torch.arange)(layer.in_features)
        index = (order // 32).int()
        scale, zero, layer.weight.data = choose_groups(layer.weight, bits, index, symmetric)
        packed = packed_linear(bits, 32, layer.in_features, layer.out_features, True)
        packed.pack(layer, scale, zero, index)
        return packed

    config = {"bits": bits, "group_size": 32, "sym": symmetric, "desc_act": reordered}
    return decode_by_running(write_by_layer(folder, pack, {"quant_method": "gptq", **config}))


def write_awq(folder):
    packed_linear = import_alone("awq.modules.linear.gemm").WQLinear_GEMM
    decode = import_alone("awq.utils.packing_utils").dequantize_gemm

    def pack(layer):
        index = torch.arange(layer.in_features) // 32
        scale, zero, layer.weight.data = choose_groups(layer.weight, 4, index, False)
        return packed_linear.from_linear(layer, 4, 32, scales=scale.T, zeros=zero.T)

    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    return {
        f"{node}.weight": decode(layer.qweight, layer.qzeros, layer.scales, 4, 32).T.clone()
        for node, layer in write_by_layer(folder, pack, config).items()
    }


def observe(model, weight_quantizer, input_quantizer):
    expected = {}
    for node, name in SAMPLED.items():
        layer = model.get_submodule(name)
        expected[f"{node}.weight"] = getattr(layer, weight_quantizer)(layer.weight).clone()
        expected[f"{node}.q_input"] = getattr(layer, input_quantizer)(PROBE.clone())
    return expected


def write_modelopt(folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, tokens = float_model(), torch.tensor([random_tokens(32)])
    rules = [*mtq.FP8_DEFAULT_CFG["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]
    mtq.quantize(model, {**mtq.FP8_DEFAULT_CFG, "quant_cfg": rules}, lambda model: model(tokens))
    expected = observe(model, "weight_quantizer", "input_quantizer")
    attention = model.model.layers[0].self_attn
    expected["blk.0.attn_k.q_cache"] = attention.k_bmm_quantizer(PROBE.clone())
    expected["blk.0.attn_v.q_cache"] = attention.v_bmm_quantizer(PROBE.clone())
    export_hf_checkpoint(model, export_dir=folder)
    return expected


def write_quark(folder, **options):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    quantizer = ModelQuantizer(LLMTemplate.get("llama").get_config("fp8", kv_cache_scheme="fp8"))
    batches = torch.utils.data.DataLoader(torch.tensor([random_tokens(32)]))
    model = quantizer.quantize_model(float_model(), batches)
    expected = observe(model, "_weight_quantizer", "_input_quantizer")
    export_safetensors(quantizer.freeze(model), str(folder), **options)
    return expected


def write_torchao(folder):
    """It tiles only on a GPU, so these are its codes, its packed scales and its decoding."""
    from torchao.quantization import utils

    torch.manual_seed(0)
    weight = torch.randn(16, 128).bfloat16()
    scales, zeros = utils.get_groupwise_affine_qparams(weight, 4, 32)
    codes = utils._quantize_affine_tinygemm(weight, (1, 32), scales, zeros, torch.int32, 0, 15)
    decoded = utils._dequantize_affine_tinygemm(
        codes, (1, 32), scales.float(), zeros.float(), torch.int32, 0, 15
    )
    packed = utils.pack_tinygemm_scales_and_zeros(scales, zeros)
    return {"codes": codes.byte(), "scales_and_zeros": packed, "decoded": decoded}


def write_sharktank(folder):
    """A whole model that it imported from GGUF, and the layouts that only GGUF files give it."""
    from amdsharktank.types import gguf_interop

    with tempfile.TemporaryDirectory() as scratch:
        source = write_llama(Path(scratch, "hf"), **SMALL_LLAMA)
        write_gguf(source, folder / "llama.gguf", "Q8_0")
        gguf_interop.load_file(folder / "llama.gguf").save(folder / "llama.irpa")
        writer = gguf.GGUFWriter(Path(scratch, "blocks.gguf"), "fixture")
        decoded = {}
        for kind in ("Q4_1", "Q4_K"):
            stored, blocks = gguf.GGMLQuantizationType[kind], random_blocks(kind, (3, 512))
            writer.add_tensor(kind, blocks, raw_dtype=stored)
            decoded[kind] = torch.from_numpy(gguf.dequantize(blocks, stored))
        finish(writer)
        gguf_interop.load_file(Path(scratch, "blocks.gguf")).save(folder / "blocks.irpa")
    return decoded


WRITERS = {
    "gptq_4": functools.partial(write_gptq, bits=4, symmetric=True),
    "gptq_4_act_order": functools.partial(write_gptq, bits=4, reordered=True),
    "gptq_3": functools.partial(write_gptq, bits=3),
    "gptq_8": functools.partial(write_gptq, bits=8),
    "awq": write_awq,
    "modelopt": write_modelopt,
    "quark": write_quark,
    "quark_fake": functools.partial(write_quark, weight_format="fake_quantized"),
    "quark_as_fp8": functools.partial(write_quark, custom_mode="fp8"),
    "torchao": write_torchao,
    "sharktank_gguf": write_sharktank,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        folder = FIXTURES / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with torch.no_grad():
            torch.save(WRITERS[name](folder), folder / "expected.pt")
        (folder / "generation_config.json").unlink(missing_ok=True)
