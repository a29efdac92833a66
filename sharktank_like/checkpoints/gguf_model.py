"""Makes a Dataset of a GGUF model."""

from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.gguf_files import read_parts
from sharktank_like.checkpoints.gguf_tokenizer import read_tokenizer
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.families.settings import MOST_BLOCKS, Settings
from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Rotary
from sharktank_like.models.nodes import checked
from sharktank_like.support.errors import InputError
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import InferenceTensor
from sharktank_like.types.theta import Theta

_END_TOKEN_KEYS = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]


def read_gguf(path: Path) -> Dataset:
    metadata, tensors = read_parts(path)
    prefix = Settings(metadata, str(path)).choice("general.architecture", {"llama": "llama."})
    options = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    decoder = _read_decoder(Settings(options, str(path), prefix), tensors)
    theta = checked(Theta(tensors), decoder.nodes())

    def split_rotary_halves(tensor: InferenceTensor) -> InferenceTensor:
        if tensor.name.split(".")[-2] not in ("attn_q", "attn_k"):
            return tensor
        return _pairs_to_halves(tensor, decoder.blocks[0].attention.head_dim)

    end_tokens = tuple(dict.fromkeys(metadata[key] for key in _END_TOKEN_KEYS if key in metadata))
    theta = theta.transform(split_rotary_halves)
    return Model(decoder, theta, read_tokenizer(metadata), end_tokens).to_dataset()


def _read_decoder(config: Settings, tensors: dict[str, InferenceTensor]) -> Decoder:
    width, heads = config.size("embedding_length"), config.size("attention.head_count")
    head_dim = config.size("attention.key_length", width // heads)
    supported: dict[str, Any] = {
        "attention.value_length": head_dim,
        "attention.causal": True,
        "rope.dimension_count": head_dim,
        "expert_count": 0,
        "expert_used_count": 0,
    }
    config.expect(**supported)
    rotary = _read_rotary(config, head_dim, tensors.pop("rope_freqs.weight", None))
    attention = Attention(heads, config.size("attention.head_count_kv", heads), head_dim, rotary)
    norm = Norm(config.number("attention.layer_norm_rms_epsilon"))
    block = Block(attention, FeedForward(config.size("feed_forward_length")), norm)
    if "token_embd.weight" not in tensors:
        raise InputError("token_embd.weight is missing")
    decoder = Decoder(
        config.size("vocab_size", tensors["token_embd.weight"].shape[0]),
        width,
        config.size("context_length"),
        (block,) * config.size("block_count", most=MOST_BLOCKS),
        norm,
    )
    config.refuse_unread("rope.scaling.original_context_length", "rope.scaling.finetuned")
    return decoder


def _read_rotary(config: Settings, head_dim: int, factors: InferenceTensor | None) -> Rotary:
    is_scaled = config.choice("rope.scaling.type", {"none": False, "linear": True}, "linear")
    linear = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1))
    divisors = torch.ones(head_dim // 2) if factors is None else factors.dequantize().flatten()
    divisors = divisors * (linear if is_scaled else 1)
    base = config.number("rope.freq_base", 10000)
    return Rotary(base, None if (divisors == 1).all() else tuple(divisors.tolist()))


def _pairs_to_halves(tensor: InferenceTensor, head_dim: int) -> InferenceTensor:
    """GGUF keeps channels that turn together side by side; we keep them half a head apart."""
    order = torch.arange(tensor.shape[0]).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
    return tensor.take_rows(order)
