"""Each family in the kind of quantized checkpoint that its publisher offers."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sharktank_like as stl
from sharktank_like.checkpoints.shapes import load_shapes
from sharktank_like.types.quantizers import BlockQuantizer
from tests.helpers import families
from tests.helpers.common import FP8, edited_copy, error, random_tokens

TOKENS = random_tokens(24)
BLOCK = 16
"""For 128. As in DeepSeek, a head's queries fill one and a half, and the keys end in a half."""
SIZES = {"hidden_size": 96, "intermediate_size": 64}
EXPERTS = SIZES | {"moe_intermediate_size": 32}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [BLOCK, BLOCK],
}
QUANTIZERS = {
    "blocks": BlockQuantizer(BLOCK, dtype=FP8),
    "tokens": stl.DynamicScaledQuantizer(dtype=FP8),
    "static": stl.StaticScaledQuantizer(scale=0.05, dtype=FP8),
}
PROJECTIONS = r"layers.*(_proj|_with_mqa|_qkvz?|_z)\.weight"


def in_blocks(weight, block):
    """Scales, and each weight's."""
    counts = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    scales = torch.empty(counts).uniform_(1, 2).bfloat16().float()
    rows, columns = (torch.arange(n) // step for n, step in zip(weight.shape, block, strict=True))
    return scales, scales[rows][:, columns]


def fp8(block, key, **more):
    def quantize(weight):
        scales, spread = (s / 256 for s in in_blocks(weight, block or weight.shape))
        codes = (weight / spread).to(FP8)
        stored = {".weight": codes, key: scales if block else scales.squeeze()}
        return stored | {f".{k}": torch.tensor(v) for k, v in more.items()}, codes.float() * spread

    return quantize


def stacks(block):
    """As in transformers' `FP8Experts`. With no blocks, gate and up have one scale each."""

    def quantize(weight):
        count, outputs, inputs = weight.shape
        whole = (outputs // 2 if inputs == SIZES["hidden_size"] else outputs, inputs)
        stored, decoded = zip(*map(fp8(block or whole, "scales"), weight), strict=True)
        codes, scales = (torch.stack([s[key] for s in stored]) for key in (".weight", "scales"))
        inputs = {} if block else {"_activation_scale": torch.linspace(0.01, 0.05, count)}
        return {"": codes, "_scale_inv": scales, **inputs}, torch.stack(decoded)

    return quantize


def int4(weight):
    scales, spread = (s / 32 for s in in_blocks(weight, (1, 32)))
    codes = (weight / spread).round().clamp(-8, 7).to(torch.int8)
    stored = {
        ".weight_packed": pack_to_int32(codes, 4),
        ".weight_scale": scales.bfloat16(),
        ".weight_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }
    return stored, codes * spread


def mxfp4(weight):
    count, inputs, outputs = weight.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {"_blocks": blocks, "_scales": scales}, decoded


def compressed(layout, ignore, **group):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "ignore": ["lm_head", *ignore],
    }


_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
_IN_BLOCKS = BLOCK_FP8, PROJECTIONS, fp8((BLOCK, BLOCK), ".weight_scale_inv")
_STATIC_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
_STACKED = "deepseek_v3", EXPERTS | {"moe_intermediate_size": 40, "stacked": True}
CASES = {  # the model, its changes, the quantization_config, which weights, and how
    "DeepSeek": ("deepseek_v3", EXPERTS | {"q_lora_rank": 48}, *_IN_BLOCKS),
    "Qwen3-Next": ("qwen3_next", EXPERTS, *_IN_BLOCKS),
    "Qwen3.5": ("qwen3_5", SIZES, *_IN_BLOCKS),
    "Qwen3.5 with experts": ("qwen3_5_moe", EXPERTS | {"stacked": False}, *_IN_BLOCKS),
    "Stacks": (*_STACKED, BLOCK_FP8, r"experts.*_proj$", stacks((BLOCK, BLOCK))),
    "Stacks with one scale": (*_STACKED, _STATIC_FP8, r"experts.*_proj$", stacks(None)),
    "GLM in blocks": ("glm4_moe", EXPERTS, *_IN_BLOCKS),
    "GLM": (
        "glm4_moe",
        EXPERTS,
        compressed(
            "float-quantized",
            ["re:.*mlp.gate$"],
            weights=_FP8 | {"strategy": "channel"},
            input_activations=_FP8 | {"strategy": "token", "dynamic": True},
        ),
        PROJECTIONS,
        fp8((1, 999), ".weight_scale"),
    ),
    "Mistral": (
        "mistral3",
        SIZES,
        _STATIC_FP8,
        "language_model.*" + PROJECTIONS,
        fp8(None, ".weight_scale_inv", activation_scale=0.05),
    ),
    "Kimi": (
        "deepseek_v3",
        EXPERTS,
        compressed(
            "pack-quantized",
            ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
            weights=_INT4,
        ),
        r"\.experts\.",
        int4,
    ),
    "Kimi K2.5": (
        "kimi_k25",
        EXPERTS,
        compressed("pack-quantized", ["re:.*self_attn.*", "re:vision_tower.*"], weights=_INT4),
        r"\.experts\.",
        int4,
    ),
    "Gemma": (
        "gemma4",
        SIZES | {"hidden_size_per_layer_input": 32},
        compressed("pack-quantized", [], weights=_INT4),
        r"(_proj|_gate|_projection)\.weight",
        int4,
    ),
    "gpt-oss": ("gpt_oss", SIZES, {"quant_method": "mxfp4"}, r"experts.*_proj$", mxfp4),
}


def write(publisher, root):
    """Returns the quantized folder, and the logits of transformers for its decoded weights."""
    name, changes, config, pattern, quantize = CASES[publisher]
    source = families.write(name, root / "floats", **changes)
    state, decoded = safetensors.torch.load_file(source / "model.safetensors"), {}
    torch.manual_seed(0)
    for key in [key for key in state if re.search(pattern, key)]:
        stored, decoded[key] = quantize(state.pop(key))
        state |= {key.removesuffix(".weight") + suffix: t for suffix, t in stored.items()}
    options = {"quantization_config": config}
    folder = edited_copy(source, root / "quantized", options)
    safetensors.torch.save_file(state, folder / "model.safetensors")
    decoded = {key: tensor.contiguous() for key, tensor in decoded.items()}
    plain = edited_copy(source, root / "decoded", tensors=lambda floats: floats.update(decoded))
    is_whole = name in families.MULTIMODAL
    kind = getattr(transformers, "AutoModelFor" + ("ImageTextToText" if is_whole else "CausalLM"))
    with torch.no_grad():
        return folder, kind.from_pretrained(plain)(torch.tensor([TOKENS])).logits[0]


@pytest.mark.parametrize(
    ("publisher", "node", "inputs"),
    [
        ("DeepSeek", "blk.1.attn_q", "blocks"),
        ("Qwen3-Next", "blk.0.ssm_qkv", "blocks"),
        ("Qwen3.5", "blk.1.attn_gate", "blocks"),
        ("Qwen3.5 with experts", "blk.0.ffn_up_exps", "blocks"),
        ("GLM in blocks", "blk.1.ffn_down_exps", "blocks"),
        ("GLM", "blk.1.ffn_down_exps", "tokens"),
        ("Mistral", "blk.1.attn_k", "static"),
        ("Kimi", "blk.1.ffn_gate_exps", None),
        ("Kimi K2.5", "blk.1.ffn_gate_exps", None),
        ("Stacks", "blk.1.ffn_up_exps", "blocks"),
        ("Stacks with one scale", "blk.1.ffn_up_exps", "static"),
        ("Gemma", "blk.1.layer_embd_proj", None),
        ("gpt-oss", "blk.1.ffn_up_exps", None),
    ],
)
def test_it_stays_packed_and_gives_the_logits_of_its_weights(publisher, node, inputs, tmp_path):
    folder, expected = write(publisher, tmp_path)
    stl.load(folder).save(tmp_path / "saved.irpa")
    dataset = stl.load(tmp_path / "saved.irpa")
    leaves = dataset.root_theta.flatten()
    assert not isinstance(leaves[f"{node}.weight"], stl.PrimitiveTensor)
    weights = {name: leaf for name, leaf in leaves.items() if not name.endswith("q_input")}
    unrounded = stl.LLM(stl.Dataset(dataset.properties, stl.Theta(weights))).logits(TOKENS)
    assert error(unrounded, expected) < 1e-4
    if inputs is None:
        assert weights.keys() == leaves.keys()
        return
    assert leaves[f"{node}.q_input"].rounds_like(QUANTIZERS[inputs])
    errors = (stl.LLM(dataset).logits(TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert 1e-3 < errors.median() < 0.25


def test_kimi_has_a_type_of_its_own_and_deepseek_a_block_that_is_not_run(tmp_path, caplog):
    def predict_ahead(state):
        last = {key: tensor for key, tensor in state.items() if ".layers.1." in key}
        state |= {key.replace("layers.1", "layers.2"): t.clone() for key, t in last.items()}

    folder, _ = write("DeepSeek", tmp_path)
    options = {"model_type": "kimi_k2", "num_nextn_predict_layers": 1}
    other = edited_copy(folder, tmp_path / "other", options, predict_ahead)
    assert stl.LLM(other).logits(TOKENS).equal(stl.LLM(folder).logits(TOKENS))
    assert "multi-token prediction are not run" in caplog.text
    assert "kv_b_proj.weight, are decoded to float32" in caplog.text


def test_the_language_models_config_may_hold_the_quantization(tmp_path):
    folder, _ = write("Qwen3.5", tmp_path)
    expected, config = (
        stl.load(folder).fingerprint(),
        json.loads((folder / "config.json").read_text()),
    )
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert stl.load(folder).fingerprint() == expected
    with pytest.raises(stl.InputError, match="describes quantized weights"):
        load_shapes(folder, None)
