import gguf
import numpy as np
import pytest
import torch

import sharktank_like as stl
from benchmarks.write_gguf import finish, write_gguf
from sharktank_like.checkpoints.gguf.blocks import BLOCK_TYPES
from sharktank_like.checkpoints.gguf.files import read_parts
from sharktank_like.validation.layer import run_layer
from tests.helpers.common import error, random_tokens, reference_model, slow_but, write_llama
from tests.helpers.quantized import SMALL_LLAMA, random_blocks


def read_back(path, kind, data):
    writer = gguf.GGUFWriter(path, "test")
    writer.add_tensor("weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer)
    return read_parts(path)[1]["weight"]


@pytest.mark.parametrize("shape", [(5, 768), (1, 256), (2, 3, 256), (1100, 256)], ids=str)
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_stay_packed_and_decode_as_gguf_does(kind, shape, tmp_path):
    data = random_blocks(kind, shape)
    tensor = read_back(tmp_path / "m.gguf", kind, data)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    assert tensor.dequantize().equal(torch.from_numpy(expected))
    assert tensor.nbytes <= 1.04 * data.nbytes
    assert all(p.load().shape == p.shape for p in tensor.planes.values())


def test_another_type_is_decoded_with_a_notice(tmp_path, caplog):
    data = random_blocks("IQ4_NL", (3, 64))
    tensor = read_back(tmp_path / "m.gguf", "IQ4_NL", data)
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType.IQ4_NL)
    assert tensor.dequantize().equal(torch.from_numpy(expected))
    assert "IQ4_NL are decoded to float32, and grow from 108 B to 768 B" in caplog.text


def test_a_type_that_nothing_decodes_is_named(tmp_path):
    with pytest.raises(stl.InputError, match="weight is stored as Q8_K"):
        read_back(tmp_path / "m.gguf", "Q8_K", np.zeros((1, 292), np.uint8))


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
@torch.no_grad()
def test_logits_match_transformers_with_the_same_rounding(kind, tmp_path):
    folder, tokens = write_llama(tmp_path / "hf", **SMALL_LLAMA), random_tokens(24)
    write_gguf(folder, tmp_path / "m.gguf", kind)
    model, stored = reference_model(folder), gguf.GGMLQuantizationType[kind]
    for weight in (p for p in model.parameters() if p.dim() == 2):
        weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), stored), stored))
    expected = model(torch.tensor([tokens])).logits[0]
    assert error(stl.LLM(tmp_path / "m.gguf").logits(tokens), expected) < 1e-4


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("kind", slow_but(["Q4_K"], BLOCK_TYPES))
def test_gpu_products_compile_and_read_blocks_as_gguf_does(kind, rows, tmp_path):
    def layer(x, theta, step):
        return stl.ops.linear(x, theta.tensor("w"))

    data, x = random_blocks(kind, (40, 768)), torch.randn(rows, 768).bfloat16()
    theta = stl.Theta({"w": read_back(tmp_path / "m.gguf", kind, data)})
    got = run_layer(layer, theta, {"x": x}, None, tmp_path / "out", tmp_path, "h100").tap("result")
    weight = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    assert error(got, x.float() @ weight.T) < 5e-3
    assert b".entry" in (tmp_path / "out/layer.vmfb").read_bytes()
