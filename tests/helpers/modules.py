"""Plain torch modules, and a way to build and call them."""

import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_flatten

import sharktank_like as stl
from tests.helpers.common import error, randomize

FREE = {0: Dim("batch", max=8), 1: Dim("length", max=64)}
PLAN = {
    "layer.self_attn.[qkv]_proj": "colwise",
    "layer.self_attn.out_proj": "rowwise",
    "layer.linear1": "colwise",
    "layer.linear2": "rowwise",
}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.layer = nn.TransformerEncoderLayer(64, 2, 128, activation="gelu", batch_first=True)
        self.head = nn.Linear(64, 5)

    def forward(self, ids, *, padding=None, gain=1.0):
        hidden = self.layer(self.embedding(ids) * gain, src_key_padding_mask=padding)
        return {"hidden": hidden, "more": (self.head(hidden.mean(1)), [ids.sum(1), None])}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def encoder():
    return randomize(Encoder())


def encoder_inputs(batch, length):
    ids = torch.randint(100, (batch, length), generator=torch.Generator().manual_seed(length))
    padding = torch.arange(length) >= (length - torch.arange(batch)).clamp(min=1)[:, None]
    return ids, {"padding": padding, "gain": 2.0}


def build_encoder(output, scheme="none", **options):
    ids, kwargs = encoder_inputs(2, 9)
    options |= {"dynamic_shapes": {"ids": FREE, "padding": FREE, "gain": None}, "scheme": scheme}
    return stl.build_module(encoder(), (ids,), output, kwargs=kwargs, **options)


def assert_close(got, expected, tolerance=1e-4):
    (got, structure), (expected, its_structure) = tree_flatten(got), tree_flatten(expected)
    assert structure == its_structure
    for ours, theirs in zip(got, expected, strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs) or error(ours, theirs.detach()) < tolerance
