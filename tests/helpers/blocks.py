"""Blocks that have each of the decoder's features between them."""

from sharktank_like.models.layers import Attention, Block, FeedForward, Norm, Rotary
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.ops.attention import Temperature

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
