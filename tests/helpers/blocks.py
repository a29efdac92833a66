"""Blocks that have each of the decoder's features between them."""

from dataclasses import replace

import sharktank_like as stl
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.delta import DeltaRule
from sharktank_like.models.feed_forward import Clamp
from sharktank_like.models.latent import Latent
from sharktank_like.models.layers import (
    Attention,
    Block,
    FeedForward,
    LayerEmbedding,
    MoE,
    Norm,
    Rotary,
)
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.ops.attention import Temperature
from sharktank_like.ops.experts import Groups
from tests.helpers.families import random_theta

WIDTH = 24
BLOCKS = {
    "window, slopes, layer norm": Block(
        Attention(6, 2, 7, rotary=None, scale=0.5, window=37, slopes=alibi_slopes(6)),
        FeedForward(50, "gelu", gated=False),
        Norm(centred=True),
        "from_norm",
    ),
    "chunks, partial rotary, QK norm": Block(
        Attention(
            2,
            1,
            44,
            Rotary(width=6, magnitude=1.3),
            Norm(),
            chunk=21,
            temperature=Temperature(0.4, 9),
        ),
        FeedForward(50),
        residual="parallel",
    ),
}

_EXPERT = FeedForward(20)
NEWER_BLOCKS = {
    "delta rule, gated shared expert": Block(
        Attention(6, 3, 8, rotary=None, delta_rule=DeltaRule(10)),
        MoE(_EXPERT, 4, 2, "softmax_of_all", shared=FeedForward(12), gates_shared=True),
    ),
    "latent, grouped experts": Block(
        Attention(4, 1, 6, latent=Latent(36, 10, 14, query_rank=18)),
        MoE(
            _EXPERT,
            12,
            3,
            "sigmoid_normalized",
            biased_choice=True,
            groups=Groups(4, 2, 2),
            weight_factor=2.5,
        ),
    ),
    "sinks, cap, clamped experts": Block(
        Attention(
            4, 2, 12, window=19, soft_cap=2.0, sinks=True, gated=True
        ).with_norm_over_all_heads(Norm()),
        MoE(FeedForward(20, clamp=Clamp(1.7, 1.5)), 6, 2, groups=Groups(3, 2, 1)),
        pre_norms=False,
        post_norms=True,
        update_factor=0.7,
    ),
    "value norm, experts' own norms": Block(
        Attention(4, 1, 16, qk_norm=Norm(), v_norm=Norm(), temperature=Temperature(0.4, 9, 0)),
        MoE(_EXPERT, 4, 2, shared=FeedForward(12), scales_experts=True, own_norms=Norm()),
        post_norms=True,
        scales_output=True,
    ),
}
_DELTA, _LATENT, _WINDOW, _FULL = NEWER_BLOCKS.values()
_SHARING = Block(
    replace(_FULL.attention, shares_kv_with=1),
    FeedForward(30),
    layer_embedding=LayerEmbedding(97, 8, "gelu_tanh"),
)
DECODERS = {
    "state and latent": Decoder(97, WIDTH, 160, (_DELTA, _LATENT), Norm()),
    "window and shared keys": Decoder(
        97,
        WIDTH,
        160,
        (_WINDOW, _FULL, _SHARING),
        Norm(),
        embedding_factor=3.0,
        logit_factor=0.8,
        logit_cap=4.0,
        window_cache=True,
    ),
}


def stable_theta(nodes):
    """A state must fade, not grow, and a norm over all heads has no bias."""
    leaves = random_theta(nodes).flatten()
    rates = {n: -x.dequantize().abs() for n, x in leaves.items() if n.endswith("ssm_a.weight")}
    return stl.Theta({n: x for n, x in (leaves | rates).items() if not n.endswith("norm.bias")})


def dataset_of(name):
    return Model(DECODERS[name], stable_theta(DECODERS[name].nodes())).to_dataset()
