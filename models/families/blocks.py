"""Makes a decoder's blocks, edits them, and describes them again."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.layers import Block, FeedForward, MoE
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.support.limits import MOST_BLOCKS

FULL_ATTENTION = {"full_attention": False, "attention": False}  # the second is its older name
_SLIDING = {**FULL_ATTENTION, "sliding_attention": True}


def repeated(block: Block, config: Settings, width: int, length: int, *depth_keys: str) -> Decoder:
    """A decoder whose blocks are all alike. `depth_keys` are the spellings of their number."""
    depth = config.size(config.spelling(*depth_keys or ["num_hidden_layers"]), most=MOST_BLOCKS)
    return Decoder(config.size("vocab_size"), width, length, (block,) * depth, block.norm)


def with_blocks(decoder: Decoder, edit: Callable[[int, Block], Block]) -> Decoder:
    return replace(decoder, blocks=tuple(edit(i, block) for i, block in enumerate(decoder.blocks)))


def with_attention(block: Block, **changes: Any) -> Block:
    return replace(block, attention=replace(block.attention, **changes))


def with_every_block(decoder: Decoder, **changes: Any) -> Decoder:
    return with_blocks(decoder, lambda _, block: replace(block, **changes))


def with_every_attention(decoder: Decoder, **changes: Any) -> Decoder:
    return with_blocks(decoder, lambda _, block: with_attention(block, **changes))


def with_alibi(decoder: Decoder) -> Decoder:
    slopes = alibi_slopes(decoder.blocks[0].attention.head_count)
    return with_every_attention(decoder, rotary=None, slopes=slopes)


def with_windows(
    decoder: Decoder,
    config: Settings,
    *,
    is_on: bool = True,
    first: int = 0,
    per_layer: bool = True,
) -> Decoder:
    """`sliding_window` applies from the block `first` on, or as `layer_types` says."""
    is_on = is_on and "sliding_window" in config
    usual = [is_on and index >= first for index in range(len(decoder.blocks))]
    sliding = config.per_block("layer_types", _SLIDING, usual)
    if any(sliding) and not is_on:
        config.refuse("layer_types", "sliding layers need a sliding_window that is turned on")
    if sliding != usual and not per_layer:
        config.ignore("layer_types", "in this family, all layers attend alike")
        sliding = usual
    window = config.size("sliding_window") if any(sliding) else None
    windows = [window if is_sliding else None for is_sliding in sliding]
    return with_blocks(decoder, lambda i, block: with_attention(block, window=windows[i]))


def describe_windows(decoder: Decoder, per_layer: bool) -> Options:
    windows = [block.attention.window for block in decoder.blocks]
    kinds = {"layer_types": ["sliding_attention" if size else "full_attention" for size in windows]}
    return {"sliding_window": max(windows, key=bool), **(kinds if per_layer else {})}


def dense_layer(decoder: Decoder) -> FeedForward:
    """The first one, or an expert if there is none."""
    layer = min((b.feed_forward for b in decoder.blocks), key=lambda each: isinstance(each, MoE))
    return layer.expert if isinstance(layer, MoE) else layer
