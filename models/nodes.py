"""What layers expect of a Theta, and the check that a Theta meets it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sharktank_like.support.errors import raise_problems
from sharktank_like.support.reporting import notice
from sharktank_like.types.planes import Shape
from sharktank_like.types.quantizers import DynamicScaledQuantizer, Quantizer, StaticScaledQuantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Slot:
    """A place for a tensor of some shape, or with no shape, for a quantizer."""

    shape: Shape | None
    required: bool = False
    cached_heads: int = 0
    """For a quantizer of the cache, which must be static, and may have a scale per head."""


@dataclass(frozen=True)
class LinearNode:
    outputs: int
    inputs: int
    may_be_tied: bool = False
    cached_heads: int = 0
    """How many heads of its output go into the KV cache."""

    def slots(self) -> dict[str, Slot]:
        return {
            "weight": Slot((self.outputs, self.inputs), required=not self.may_be_tied),
            "bias": Slot((self.outputs,)),
            "premul_input": Slot((self.inputs,)),
            "q_input": Slot(None),
            **(
                {"q_cache": Slot(None, cached_heads=self.cached_heads)} if self.cached_heads else {}
            ),
        }


@dataclass(frozen=True)
class ExpertsNode:
    """A stack of matrices. They share what is done to their input."""

    count: int
    outputs: int
    inputs: int

    def slots(self) -> dict[str, Slot]:
        return {
            "weight": Slot((self.count, self.outputs, self.inputs), required=True),
            "bias": Slot((self.count, self.outputs)),
            "premul_input": Slot((self.inputs,)),
            "q_input": Slot(None),
        }


@dataclass(frozen=True)
class RouterNode:
    """Never quantized: it is small, and an error here would choose another expert, or the like."""

    outputs: int
    inputs: int

    def slots(self) -> dict[str, Slot]:
        weight = Slot((self.outputs, self.inputs), required=True)
        return {"weight": weight, "bias": Slot((self.outputs,))}


@dataclass(frozen=True)
class ParameterNode:
    """Any other tensor. Schemes leave it as it is."""

    shape: Shape

    def slots(self) -> dict[str, Slot]:
        return {"weight": Slot(self.shape, required=True)}


@dataclass(frozen=True)
class CacheNode:
    """Keys or values that another block wrote. A copy of its quantizer tells how to read them."""

    heads: int

    def slots(self) -> dict[str, Slot]:
        return {"q_cache": Slot(None, cached_heads=self.heads)}


@dataclass(frozen=True)
class NormNode:
    width: int

    def slots(self) -> dict[str, Slot]:
        return {"weight": Slot((self.width,), required=True), "bias": Slot((self.width,))}


@dataclass(frozen=True)
class TableNode:
    rows: int
    width: int

    def slots(self) -> dict[str, Slot]:
        return {"weight": Slot((self.rows, self.width), required=True)}


@dataclass(frozen=True)
class PositionsNode:
    """A table with a row per position."""

    rows: int
    width: int

    def slots(self) -> dict[str, Slot]:
        return {"weight": Slot((self.rows, self.width), required=True)}


Node = (
    LinearNode
    | ExpertsNode
    | RouterNode
    | NormNode
    | TableNode
    | PositionsNode
    | ParameterNode
    | CacheNode
)


@dataclass(frozen=True)
class SharedInput:
    """A tapped result, and the nodes that multiply it by their weights."""

    tap: str
    readers: tuple[str, ...]
    producer: str | None
    """The node whose output channels it is linear in, so that a factor on them can move there.

    Inputs with one producer can only be rescaled together. A channel of `attn_v` reaches every
    query head that shares its KV head.
    """


def slots_of(nodes: Mapping[str, Node]) -> dict[str, Slot]:
    return {f"{name}.{key}": slot for name, n in nodes.items() for key, slot in n.slots().items()}


def checked(theta: Theta, nodes: Mapping[str, Node]) -> Theta:
    """Refuses missing, misshapen and leftover leaves, and has NaN refused when it is read."""
    leaves = theta.flatten()
    raise_problems("the weights do not fit the config", find_problems(leaves, slots_of(nodes), {}))
    return Theta({name: guarded(leaf, name) for name, leaf in leaves.items()})


def guarded(leaf: Leaf, label: str) -> Leaf:
    return leaf.map_planes(lambda plane: plane.guard(label))


def find_problems(
    leaves: Mapping[str, Leaf], slots: Mapping[str, Slot], labels: Mapping[str, str]
) -> Iterator[str]:
    """`labels` gives the names by which the user knows the leaves, where those are others."""
    for name, slot in slots.items():
        leaf, label = leaves.get(name), labels.get(name, name)
        if leaf is None:
            if slot.required:
                yield f"{label} is missing"
        elif slot.shape is None:
            if not isinstance(leaf, StaticScaledQuantizer if slot.cached_heads else Quantizer):
                yield f"{label} should be a {'static ' * bool(slot.cached_heads)}quantizer"
            elif isinstance(leaf, StaticScaledQuantizer) and leaf.scale_count not in (
                1,
                slot.cached_heads,
            ):
                yield f"{label} has {leaf.scale_count} scales; only the cache may have one per head"
        elif not isinstance(leaf, InferenceTensor):
            yield f"{label} should be a tensor"
        elif leaf.shape != slot.shape:
            yield f"{label} has the shape {list(leaf.shape)}, not {list(slot.shape)}"
        elif isinstance(leaf, PrimitiveTensor) and not leaf.dtype.is_floating_point:
            yield f"{label} is {leaf.describe()}, with no scales to make floats of it"
    for name, leaf in leaves.items():
        if name not in slots and not _is_input_quantizer(name, leaf):
            yield f"{labels.get(name, name)} is not part of this model"


def notice_idle_quantizers(theta: Theta, nodes: Mapping[str, Node]) -> None:
    """It is handy to put `q_input` on every node, but only linear nodes apply it."""
    slots = slots_of(nodes)
    idle = [name for name in theta.flatten() if name not in slots]
    if idle:
        notice(
            f"{len(idle)} q_input quantizers are not on linear layers, so nothing applies them "
            f"(such as {idle[0]})"
        )


def mixes_tokens(theta: Theta) -> bool:
    """Whether a token's result depends on the rest of its call, through a scale per tensor."""
    leaves = theta.flatten().values()
    return any(isinstance(q, DynamicScaledQuantizer) and q.per == "tensor" for q in leaves)


def _is_input_quantizer(name: str, leaf: Leaf) -> bool:
    return isinstance(leaf, Quantizer) and name.rpartition(".")[2] == "q_input"
