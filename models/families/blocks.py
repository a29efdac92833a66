"""Makes a decoder's blocks, edits them, and describes them again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.families.settings import Options, Settings
from sharktank_like.models.layers import Block, FeedForward, MoE, Rotary
from sharktank_like.models.positions import alibi_slopes
from sharktank_like.support.limits import MOST_BLOCKS

FULL_ATTENTION = {"full_attention": False, "attention": False}  # the second is its older name
_SLIDING = {**FULL_ATTENTION, "sliding_attention": True}


def repeated(block: Block, config: Settings, width: int, length: int, *depth_keys: str) -> Decoder:
    """A decoder whose blocks are all alike. `depth_keys` are the spellings of their number."""
    if config.get("per_layer_config"):
        config.refuse("per_layer_config", "this family's layers take no options of their own")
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


def all_but_every(period: int, decoder: Decoder) -> list[bool]:
    """For each block, whether it is not the last of a run of `period`."""
    return [(index + 1) % period != 0 for index in range(len(decoder.blocks))]


def read_mixed_windows(
    decoder: Decoder, config: Settings, usual: Sequence[bool], *, is_on: bool = True
) -> Decoder:
    """`sliding_window` applies as `layer_types` says, or else to the `usual` blocks."""
    sliding = config.per_block("layer_types", _SLIDING, usual)
    if any(sliding) and not is_on:
        config.refuse("layer_types", "sliding layers need a sliding_window that is turned on")
    window = config.size("sliding_window") if any(sliding) else None
    return with_mixed_windows(decoder, sliding, window)


def with_mixed_windows(decoder: Decoder, sliding: Sequence[bool], window: int | None) -> Decoder:
    """The layers with a window get a cache of their own."""
    windows = [window if is_sliding else None for is_sliding in sliding]
    decoder = with_blocks(decoder, lambda i, block: with_attention(block, window=windows[i]))
    return replace(decoder, window_cache=True)


def with_window_rotary(decoder: Decoder, rotary: Rotary) -> Decoder:
    """For the layers that have a window."""
    return with_blocks(
        decoder, lambda _, b: with_attention(b, rotary=rotary) if b.attention.window else b
    )


def with_experts(decoder: Decoder, moe: MoE, is_sparse: Callable[[int], bool]) -> Decoder:
    return with_blocks(decoder, lambda i, b: replace(b, feed_forward=moe) if is_sparse(i) else b)


def describe_windows(decoder: Decoder, per_layer: bool) -> Options:
    windows = [block.attention.window for block in decoder.blocks]
    kinds = {"layer_types": ["sliding_attention" if size else "full_attention" for size in windows]}
    return {"sliding_window": max(windows, key=bool), **(kinds if per_layer else {})}


def dense_layer(decoder: Decoder) -> FeedForward:
    """The first one, or an expert if there is none."""
    layer = min((b.feed_forward for b in decoder.blocks), key=lambda each: isinstance(each, MoE))
    return layer.expert if isinstance(layer, MoE) else layer


def first_moe(decoder: Decoder) -> MoE | None:
    return next((b.feed_forward for b in decoder.blocks if isinstance(b.feed_forward, MoE)), None)
