"""Tensor parallelism: every rank gets a slice of every block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sharktank_like.bundle.manifest import ADDEND
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.layers import Attention, Block, FeedForward, MoE
from sharktank_like.sharding.axes import (
    SPLIT_INPUTS,
    SPLIT_NORMS,
    SPLIT_OUTPUTS,
    SPLIT_PARAMETERS,
    SPLIT_TAPS,
    Axis,
)
from sharktank_like.sharding.cuts import even_cuts, head_cuts, scaled
from sharktank_like.support.errors import InputError
from sharktank_like.types.quantizers import BlockQuantizer, StaticScaledQuantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf
from sharktank_like.types.theta import Theta

Share = Mapping[Axis, range]
"""A rank's part of each axis."""
_STACKS = [node for node, axis in (SPLIT_OUTPUTS | SPLIT_INPUTS).items() if axis is Axis.ROUTED]


@dataclass(frozen=True)
class Rank:
    decoder: Decoder
    theta: Theta
    shares: Mapping[str, Share]
    """By the prefix of the names that they apply to: `blk.3.`, or nothing."""

    @property
    def first_token(self) -> int:
        return self.shares[""][Axis.VOCABULARY].start

    def kv_heads(self, block: int) -> range:
        return self.shares[f"blk.{block}."][Axis.KV_HEADS]

    def position_of(self, tap: str) -> int:
        """Where this rank's part of an intermediate result lies in the whole one."""
        prefix, name = _split_name(tap)
        if Axis.EXPERTS in self.shares[prefix] and SPLIT_TAPS.get(name) is Axis.ROUTED:
            return ADDEND
        return self.shares[prefix][SPLIT_TAPS[name]].start if name in SPLIT_TAPS else 0


def split_model(model: Model, size: int, *, by_expert: bool = False) -> list[Rank]:
    """Slices what is already quantized, so that `size` does not change the mathematics."""
    decoder, leaves = model.decoder, model.theta.flatten()
    heads = min(block.attention.head_count for block in decoder.blocks)
    if size > heads:
        raise InputError(f"--tensor-parallelism-size {size} is more than the {heads} query heads")
    has_experts = any(isinstance(block.feed_forward, MoE) for block in decoder.blocks)
    if by_expert and (size == 1 or not has_experts):
        raise InputError("--expert-parallel needs experts, and a --tensor-parallelism-size above 1")
    vocabulary = _cut_axis(model.theta, Axis.VOCABULARY, decoder.vocabulary_size, size)
    shares: dict[str, list[Share]] = {"": [{Axis.VOCABULARY: span} for span in vocabulary]}
    for index, block in enumerate(decoder.blocks):
        shares[f"blk.{index}."] = _share_out(block, model.theta("blk", index), size, by_expert)

    ranks = []
    for number in range(size):
        own = {prefix: of_ranks[number] for prefix, of_ranks in shares.items()}
        blocks = tuple(
            _local_block(block, shares[f"blk.{index}."], number)
            for index, block in enumerate(decoder.blocks)
        )
        local = replace(decoder, vocabulary_size=len(vocabulary[number]), blocks=blocks)
        sliced = {
            name: _local_leaf(name, leaf, own, number, decoder) for name, leaf in leaves.items()
        }
        ranks.append(Rank(local, Theta({n: leaf for n, leaf in sliced.items() if leaf}), own))
    return ranks


def _share_out(block: Block, theta: Theta, size: int, by_expert: bool) -> list[Share]:
    attention = block.attention
    if attention.delta_rule and size > attention.kv_head_count:
        raise InputError(
            f"--tensor-parallelism-size {size} is more than the {attention.kv_head_count} key "
            "heads of the recurrent layers"
        )
    heads = head_cuts(attention.head_count, attention.kv_head_count, size)
    hidden = {
        axis: _cut_axis(theta, axis, layer.hidden_width, size)
        for axis, layer in _dense_parts(block.feed_forward).items()
        if axis is not Axis.ROUTED or not by_expert
    }
    if by_expert and isinstance(moe := block.feed_forward, MoE):
        hidden[Axis.EXPERTS] = _cut_axis(theta, Axis.EXPERTS, moe.expert_count, size)
        hidden[Axis.ROUTED] = [range(moe.expert.hidden_width)] * size
    return [
        _attention_share(attention, *own) | {axis: cuts[number] for axis, cuts in hidden.items()}
        for number, own in enumerate(heads)
    ]


def _attention_share(attention: Attention, heads: range, kv_heads: range) -> dict[Axis, range]:
    share = {
        Axis.HEADS: heads,
        Axis.KV_HEADS: kv_heads,
        Axis.QUERIES: scaled(heads, attention.head_dim),
        Axis.KEYS: scaled(kv_heads, attention.head_dim),
        Axis.VALUES: scaled(kv_heads, attention.value_dim),
        Axis.ATTENDED: scaled(heads, attention.value_dim),
        Axis.HEAD_OUTPUTS: scaled(heads, (attention.latent or attention).value_dim),
    }
    if attention.latent:
        share[Axis.PLAIN_QUERIES] = scaled(heads, attention.latent.key_dim)
    if attention.delta_rule:
        channels = attention.delta_rule.geometry(attention, 1).head_channels
        share[Axis.CONVOLVED] = scaled(kv_heads, channels)
    return share


def _dense_parts(layer: FeedForward | MoE) -> dict[Axis, FeedForward]:
    if isinstance(layer, FeedForward):
        return {Axis.HIDDEN: layer}
    return {Axis.ROUTED: layer.expert} | ({Axis.SHARED: layer.shared} if layer.shared else {})


def _local_block(block: Block, shares: Sequence[Share], number: int) -> Block:
    whole, share = block.feed_forward, shares[number]
    parts = {
        axis: replace(layer, hidden_width=len(share[axis]))
        for axis, layer in _dense_parts(whole).items()
    }
    local = (
        parts[Axis.HIDDEN]
        if isinstance(whole, FeedForward)
        else replace(whole, expert=parts[Axis.ROUTED], shared=parts.get(Axis.SHARED))
    )
    if isinstance(local, MoE) and (held := share.get(Axis.EXPERTS)):
        local = replace(local, held=(held.start, len(held)))
    attention = _local_attention(block.attention, share, shares)
    return replace(block, attention=attention, feed_forward=local)


def _local_attention(attention: Attention, share: Share, shares: Sequence[Share]) -> Attention:
    heads, sizes = share[Axis.HEADS], attention.qk_norm_sizes
    copies = sum(other[Axis.KV_HEADS] == share[Axis.KV_HEADS] for other in shares)
    return replace(
        attention,
        head_count=len(heads),
        kv_head_count=len(share[Axis.KV_HEADS]),
        slopes=attention.slopes and attention.slopes[heads.start : heads.stop],
        qk_norm_sizes=sizes and (sizes[0], sizes[1] * copies),  # each copy adds its squares
    )


def _cut_axis(theta: Theta, axis: Axis, length: int, size: int) -> list[range]:
    if size > length:
        raise InputError(f"--tensor-parallelism-size {size} is more than the {length} {axis.value}")
    blocks: set[int] = set()
    for nodes, weight_axis in ((SPLIT_OUTPUTS, -2), (SPLIT_INPUTS, -1)):
        for node in (node for node, along in nodes.items() if along is axis):
            if weight := theta.optional_tensor(node, "weight"):
                blocks |= weight.block_sizes(weight_axis)
    return even_cuts(length, size, blocks)


def _local_leaf(
    name: str, leaf: Leaf, shares: Mapping[str, Share], number: int, decoder: Decoder
) -> Leaf | None:
    prefix, local_name = _split_name(name)
    node, _, key = local_name.rpartition(".")
    if isinstance(leaf, StaticScaledQuantizer) and leaf.scale_count > 1:
        return leaf.map_planes(lambda scales: scales.narrow(0, shares[prefix][Axis.KV_HEADS]))
    if isinstance(leaf, BlockQuantizer) and node in SPLIT_INPUTS:
        leaf.check_cut(shares[prefix][SPLIT_INPUTS[node]].start)
    if not isinstance(leaf, InferenceTensor):
        return leaf
    if node in _STACKS and (held := shares[prefix].get(Axis.EXPERTS)):
        return leaf if key == "premul_input" else leaf.narrow(0, held)
    if node in SPLIT_PARAMETERS:
        return leaf.narrow(0, shares[prefix][SPLIT_PARAMETERS[node]])
    if node in SPLIT_NORMS and decoder.blocks[int(name.split(".")[1])].attention.qk_norm_sizes:
        return leaf.narrow(0, shares[prefix][SPLIT_NORMS[node]])
    if node in SPLIT_OUTPUTS and key != "premul_input":
        return leaf.narrow(-2 if key == "weight" else -1, shares[prefix][SPLIT_OUTPUTS[node]])
    if node in SPLIT_INPUTS and key == "bias":
        return leaf if number == 0 else None
    if node in SPLIT_INPUTS:
        return leaf.narrow(-1, shares[prefix][SPLIT_INPUTS[node]])
    return leaf


def _split_name(name: str) -> tuple[str, str]:
    parts = name.split(".", 2)
    return (f"blk.{parts[1]}.", parts[2]) if parts[0] == "blk" and len(parts) == 3 else ("", name)
