"""What a family produces: a decoder, and where in the checkpoint each of its nodes is."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

import torch

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.layers import Attention
from sharktank_like.ops.tokenwise import Activation
from sharktank_like.support.errors import InputError

_BLOCK_NUMBER = re.compile(r"(?<=^blk\.)\d+")
SHARES_KEYS = "their blocks read the keys and values of earlier ones"
PREDICTS_AHEAD = "the layers for multi-token prediction are not run"
ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclass(frozen=True, eq=False)
class Rows:
    """Some of a module's `total` output channels, in the order in which a node wants them."""

    picked: torch.Tensor
    total: int


@dataclass(frozen=True)
class Module:
    """A module of the checkpoint, and how a node differs from it."""

    name: str
    """`{}` stands for a block's number. With `{expert}` too, there is a module for each expert."""
    rows: Rows | None = None
    transposed: bool = False
    """Whether a float weight is [in, out]. The quantized formats are [out, in] regardless."""
    bare: bool = False
    """Whether the weight is stored under `name` itself, with no `.weight`."""
    unit_rows: bool = False
    """Whether the model scales each row to length 1 before it uses the weight."""
    offset: float = 0
    """What the model adds to the stored weight, as some do to a norm's."""
    columns: range | None = None
    """The part of the weight's last axis that the node is."""
    column_order: Rows | None = None
    """As `rows`, for a weight whose inputs are in another order."""
    convert: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Any other change, made last, to the decoded weight. It must also work on 'meta'."""
    restore: Callable[..., torch.Tensor] | None = None
    """Undoes `convert` for writing, given the weights of all the nodes that lie in the module."""


Place = str | Module | tuple[Module, ...]
"""A module, or only its name, or the several forms in which checkpoints hold it."""


@dataclass(frozen=True)
class Translation:
    decoder: Decoder
    names: Mapping[str, Place]
    """By our nodes, with `{}` for a block's number. It may list nodes that the decoder lacks.

    A name with the number itself comes first, for a block that differs from the others.
    """
    biased: Collection[str]
    """The nodes, as in `names`, that have a bias."""
    tied: bool
    """Whether the head is the embedding table."""
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The weights of nodes, as in `names`, that the checkpoint has no module for.

    Each is broadcast to its node's shape.
    """
    skipped: Mapping[str, str] = field(default_factory=dict)
    """Patterns for stored tensors that are not used, each with the reason that a notice gives."""

    def modules_of(self, node: str) -> list[Module]:
        """The forms in which checkpoints hold a node, with its block's number filled in."""
        place, block = (
            self.names.get(node, self.names.get(pattern_of(node))),
            _BLOCK_NUMBER.search(node),
        )
        if place is None:
            raise InputError(f"the family's names do not say where {pattern_of(node)} is")
        modules = forms_of(place)
        return [replace(m, name=m.name.replace("{}", block[0])) if block else m for m in modules]


def pattern_of(node: str) -> str:
    return _BLOCK_NUMBER.sub("{}", node)


def biased_in(tensors: Iterable[str]) -> set[str]:
    """The patterns of the nodes that have a bias among these tensors' names."""
    return {pattern_of(name).removesuffix(".bias") for name in tensors if name.endswith(".bias")}


def forms_of(place: Place) -> tuple[Module, ...]:
    forms = place if isinstance(place, tuple) else (place,)
    return tuple(Module(form) if isinstance(form, str) else form for form in forms)


def offset_norms(names: Mapping[str, str]) -> dict[str, Place]:
    """For a family that stores a norm's weight less 1."""
    return {
        node: Module(name, offset=1) if node.endswith("_norm") else name
        for node, name in names.items()
    }


def fused_gate_and_up(name: str, width: int) -> dict[str, Place]:
    gate, up = (Rows(half, 2 * width) for half in torch.arange(2 * width).chunk(2))
    return {"blk.{}.ffn_gate": Module(name, gate), "blk.{}.ffn_up": Module(name, up)}


def fused_attention(
    name: str, attention: Attention, *, per_kv_head: bool = False, transposed: bool = False
) -> dict[str, Place]:
    """For one module that holds Q, K and V: one after the other, or so for each KV head in turn."""
    heads = (attention.head_count, attention.kv_head_count, attention.kv_head_count)
    groups, total = attention.kv_head_count if per_kv_head else 1, sum(heads) * attention.head_dim
    sizes = [count * attention.head_dim // groups for count in heads]
    parts = torch.arange(total).view(groups, -1).split(sizes, 1)
    return {
        f"blk.{{}}.attn_{letter}": Module(name, Rows(part.flatten(), total), transposed)
        for letter, part in zip("qkv", parts, strict=True)
    }


def paired_rotary(queries: str, keys: str, attention: Attention) -> dict[str, Place]:
    """For modules that keep the two channels of a rotary pair side by side. We keep them apart."""
    assert attention.rotary is not None
    width = attention.rotary.width or attention.head_dim
    order = [*range(0, width, 2), *range(1, width, 2), *range(width, attention.head_dim)]

    def reordered(name: str, heads: int) -> Module:
        total = heads * attention.head_dim
        return Module(name, Rows(torch.arange(total).view(heads, -1)[:, order].flatten(), total))

    return {
        "blk.{}.attn_q": reordered(queries, attention.head_count),
        "blk.{}.attn_k": reordered(keys, attention.kv_head_count),
    }


def expert_stacks(
    each: str, stacked: str, projections: tuple[str, str, str], width: int, transposed: bool = False
) -> dict[str, Place]:
    """Experts come as modules under `each`, whose `projections` are gate, up and down, or as the
    two tensors `gate_up_proj` and `down_proj` under `stacked`.
    """
    gate, up = (Rows(half, 2 * width) for half in torch.arange(2 * width).chunk(2))
    whole = {
        "gate": Module(f"{stacked}.gate_up_proj", gate, transposed, bare=True),
        "up": Module(f"{stacked}.gate_up_proj", up, transposed, bare=True),
        "down": Module(f"{stacked}.down_proj", None, transposed, bare=True),
    }
    return {
        f"blk.{{}}.ffn_{part}_exps": (Module(f"{each}.{{expert}}.{projection}"), whole[part])
        for part, projection in zip(whole, projections, strict=True)
    }
