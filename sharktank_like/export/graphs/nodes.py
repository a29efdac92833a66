"""Our kinds of FX node, and how passes make and read nodes.

A node's `meta` has its fake `val`, the `module` that it ran in, and the `place` in the user's code.
Sizes are not nodes: they stand in arguments as torch's symbolic numbers.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from sharktank_like.ops.paging import LayerCache
from sharktank_like.types.tensors import Leaf

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_SLOT = object()

pytree.register_pytree_node(
    LayerCache,
    lambda cache: ([cache.pages, cache.quantizers], replace(cache, pages=None)),
    lambda parts, cache: replace(cache, **dict(zip(("pages", "quantizers"), parts, strict=True))),
)


@dataclass(frozen=True, eq=False)
class Call:
    """The target of a node that calls one of our ops. It takes the tensors, and returns a list."""

    function: Callable[..., Any]
    constants: tuple[Any, ...]
    _spec: pytree.TreeSpec

    @classmethod
    def of(
        cls, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> tuple["Call", list[Any]]:
        """Also returns the tensors, or the nodes, among the arguments."""
        items, spec = pytree.tree_flatten(arguments)
        is_tensor = [isinstance(item, torch.Tensor | Node) for item in items]
        pairs = list(zip(items, is_tensor, strict=True))
        call = cls(function, tuple(_SLOT if taken else item for item, taken in pairs), spec)
        return call, [item for item, taken in pairs if taken]

    @property
    def __name__(self) -> str:
        return self.function.__name__

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        given = iter(tensors)
        items = [next(given) if item is _SLOT else item for item in self.constants]
        return pytree.tree_unflatten(items, self._spec)

    def __call__(self, *tensors: Any) -> list[Any]:
        return as_list(self.function(**self.arguments(tensors)))


@dataclass(frozen=True, eq=False)
class Stored:
    """The target of a node that reads one plane of a leaf."""

    leaf: Leaf
    key: str = "data"
    __name__ = "stored"

    def __call__(self) -> torch.Tensor:
        return self.leaf.planes[self.key].load()


def as_list(results: Any) -> list[Any]:
    if results is None:
        return []
    return list(results) if isinstance(results, list | tuple) else [results]


def value_of(node: Node) -> Any:
    return node.meta["val"]


def name_of(node: Node) -> str:
    """Of its op, such as `aten.sort` or `ops.norm`."""
    if is_result(node):
        return name_of(node.all_input_nodes[0])
    if isinstance(node.target, Call):
        return f"ops.{node.target.__name__}"
    name = getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", None)
    return str(name or node.name)


def is_result(node: Node) -> bool:
    return node.target is operator.getitem


def is_ours(node: Node) -> bool:
    """Whether it is one of our calls, or a result of one."""
    return isinstance((node.all_input_nodes[0] if is_result(node) else node).target, Call)


def calls(graph: Graph, function: Callable[..., Any]) -> Iterator[tuple[Node, dict[str, Any]]]:
    """The nodes that call `function`, and their arguments. The graph may change meanwhile."""
    for node in list(graph.nodes):
        if isinstance(node.target, Call) and node.target.function is function:
            yield node, node.target.arguments(node.args)


def arguments_of(node: Node) -> dict[str, Any]:
    """Of a torch op, by name and with the defaults."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((each.name for each in declared), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def expression_of(size: Any) -> Any:
    """A plain number, or a sympy expression of the inputs' sizes."""
    if not isinstance(size, SYMBOLIC):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(map(expression_of, value_of(node).shape))


def inputs_of(graph: Graph) -> list[Node]:
    return list(graph.find_nodes(op="placeholder"))


def outputs_of(graph: Graph) -> list[Any]:
    return as_list(graph.output_node().args[0])


def insert(before: Node, target: Any, *args: Any, value: Any = None, **kwargs: Any) -> Node:
    """A node from the same place as `before`. Without a `value`, the op works that out."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, name="node")
    node.args, node.kwargs = args, kwargs  # afterwards, as FX warns of sizes among them
    if value is None:
        given, named = torch.fx.map_arg((args, kwargs), value_of)
        with enable_python_dispatcher():  # without it, some ops fix the dynamic sizes
            value = target(*given, **named)
    node.meta = {key: before.meta.get(key, "") for key in ("module", "place")} | {"val": value}
    return node


def insert_call(
    before: Node, function: Callable[..., Any], values: Sequence[Any], **arguments: Any
) -> list[Node]:
    """Returns the nodes of its results, which are like `values`."""
    call, tensors = Call.of(function, arguments)
    node = insert(before, call, *tensors, value=list(values))
    return [insert(before, operator.getitem, node, number) for number in range(len(values))]


def insert_stored(before: Node, stored: Stored, like: torch.Tensor) -> Node:
    plane = stored.leaf.planes[stored.key]
    return insert(before, stored, value=like.new_empty(plane.shape, dtype=plane.dtype))


def substitute(old: Node, new: Node) -> None:
    """`new` takes over the uses of `old`, and the name under which it is validated."""
    old.replace_all_uses_with(new)
    new.meta |= {key: old.meta[key] for key in ("tap", "first_column") if key in old.meta}
    old.graph.erase_node(old)


def substitute_call(old: Node, results: Sequence[Node]) -> None:
    for user in list(old.users):
        substitute(user, results[user.args[1]])  # type: ignore[index]
    old.graph.erase_node(old)


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_for_effect = isinstance(node.target, Call) and not value_of(node)
        if node.op not in ("placeholder", "output") and not node.users and not is_for_effect:
            graph.erase_node(node)


def copy_of(graph: Graph) -> Graph:
    copy, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        new = copies[node] = copy.create_node(node.op, node.target, name=node.name)
        new.args, new.kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        new.meta = dict(node.meta)
    return copy
