"""A Llama's weights as Meta, torchtune and gpt-fast save them."""

import json

import safetensors.torch
import torch

PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "n_kv_heads": 2,
    "vocab_size": -1,
    "multiple_of": 32,
    "ffn_dim_multiplier": 1.3,
    "norm_eps": 1e-6,
}
SHARED_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
TORCHTUNE = SHARED_NAMES | {
    "self_attn": "attn",
    "o_proj": "output_proj",
    "input_layernorm": "sa_norm",
    "post_attention_layernorm": "mlp_norm",
    "norm.weight": "norm.scale",
}


def renamed(folder, names):
    state = {}
    for name, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2)
        for old, new in names.items():
            name = name.replace(old, new)
        state[name] = tensor
    return state


def saved(state, folder, name="model.pt", **params):
    folder.mkdir(exist_ok=True)
    torch.save(state, folder / name)
    (folder / "params.json").write_text(json.dumps(PARAMS | params))
    return folder / name


def tiled(codes, inner_tiles):
    """Each nibble is fetched from the place that PyTorch's CUDA packer takes it from."""
    shape = (len(codes) // 8, codes.shape[1] // (16 * inner_tiles), 32, inner_tiles // 2, 8)
    a, b, t, j, p = torch.unravel_index(torch.arange(codes.numel()).view(shape), shape)
    column = 16 * inner_tiles * b + 32 * j + 8 * (p % 4) + 2 * (t % 4) + p // 4
    return (codes[8 * a + t // 4, column].long() << 4 * p).sum(-1).int()


def as_int4(state, group=32, inner_tiles=8):
    """Returns it, and the same in floats. Every row is padded to 1024 inputs."""
    packed, floats = dict(state), dict(state)
    for name, weight in state.items():
        if weight.dim() == 2 and "tok_embeddings" not in name:
            groups = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 1024))
            groups = groups.unflatten(1, (-1, group))
            scale = (groups.abs().amax(-1, keepdim=True) / 6 + 1e-6).bfloat16()
            zero = groups.mean(-1, keepdim=True).bfloat16()
            codes = ((groups - zero) / scale).round().clamp(-8, 7)
            packed[name] = tiled(codes.flatten(1) + 8, inner_tiles)
            factors = torch.cat([scale, zero], -1).transpose(0, 1).contiguous()
            packed[name.replace("weight", "scales_and_zeros")] = factors
            floats[name] = (codes * scale + zero).flatten(1)[:, : weight.shape[1]]
    return packed, floats
