"""Gives torch's linear layers, norms, activations and residual sums to our ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like import ops
from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.nodes import (
    SYMBOLIC,
    Call,
    Stored,
    arguments_of,
    insert_call,
    is_ours,
    is_result,
    remove_unused,
    shape_of,
    substitute,
    value_of,
)
from sharktank_like.export.graphs.recording import try_kernel
from sharktank_like.export.graphs.simplifying import is_view
from sharktank_like.ops.checks import FLOATS
from sharktank_like.ops.registry import Op, Target
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import PrimitiveTensor

aten = torch.ops.aten

Match = tuple[Op[..., Any], dict[str, Any]] | None

_ACTIVATIONS: dict[Any, str] = {
    aten.gelu.default: "gelu",
    aten.silu.default: "silu",
    aten.relu.default: "relu",
}


def match_ops(graph: Graph, target: Target, constants: Constants) -> None:
    matcher = _Matcher(constants)
    for node in list(graph.nodes):
        if getattr(node.meta.get("val"), "dtype", None) not in FLOATS:
            continue
        if (found := matcher.match(node)) is None:
            continue
        call, tensors = Call.of(*found)
        try:
            try_kernel(call, [value_of(tensor) for tensor in tensors], target)
        except InputError:  # torch's op is more general than ours, and turbine lowers it
            continue
        substitute(node, *insert_call(node, found[0], [value_of(node)], **found[1]))
    remove_unused(graph)


class _Matcher:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._rules: dict[Any, Callable[[Node, dict[str, Any]], Match]] = {
            aten.linear.default: self._linear,
            aten.addmm.default: self._product,
            aten.mm.default: self._product,
            aten.matmul.default: self._product,
            aten.layer_norm.default: self._norm,
            aten.rms_norm.default: self._norm,
            aten.add.Tensor: self._add,
            **dict.fromkeys(_ACTIVATIONS, self._activation),
        }

    def match(self, node: Node) -> Match:
        rule = self._rules.get(node.target)
        return rule and rule(node, arguments_of(node))

    def _linear(self, node: Node, given: dict[str, Any]) -> Match:
        return self._as_linear(given["input"], self._weight(given["weight"]), given["bias"])

    def _product(self, node: Node, given: dict[str, Any]) -> Match:
        *bias, x, matrix = node.all_input_nodes if len(node.all_input_nodes) > 1 else (node, node)
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1
        if not is_plain or len(node.args) != len(bias) + 2 or len(shape_of(matrix)) != 2:
            return None
        weight = self._derived(self._weight(matrix), "t", shape_of(matrix)[::-1], torch.t)
        return self._as_linear(x, weight, bias[0] if bias else None)

    def _as_linear(self, x: Node, weight: PrimitiveTensor | None, bias: Node | None) -> Match:
        biases = [bias and self._weight(bias)]
        if weight is None or (bias and biases == [None]):
            return None
        rest = dict.fromkeys(("quantizer", "amax", "dtype"))
        return ops.fused_linear, {"x": x, "weights": [weight], "biases": biases, **rest}

    def _norm(self, node: Node, given: dict[str, Any]) -> Match:
        weight, bias = (given.get(key) and self._weight(given[key]) for key in ("weight", "bias"))
        if weight is None or (given.get("bias") and bias is None):
            return None
        x, centred = given["input"], node.target is aten.layer_norm.default
        epsilon = given["eps"]
        return ops.norm, {
            "x": x,
            "weight": weight,
            "bias": bias,
            "epsilon": epsilon,
            "centred": centred,
        }

    def _activation(self, node: Node, given: dict[str, Any]) -> Match:
        """Elsewhere than after a kernel of ours, IREE fuses it with its neighbours."""
        name = "gelu_tanh" if given.get("approximate") == "tanh" else _ACTIVATIONS[node.target]
        arguments = {"x": given["self"], "up": None, "activation": name}
        return (ops.activate, arguments) if is_ours(given["self"]) else None

    def _add(self, node: Node, given: dict[str, Any]) -> Match:
        x, y = given["self"], given["other"]
        if not isinstance(y, Node) or given["alpha"] != 1 or not (is_ours(x) or is_ours(y)):
            return None
        kinds = {(shape_of(each), value_of(each).dtype) for each in (x, y)}
        return (ops.add, {"x": x, "y": y}) if len(kinds) == 1 else None

    def _weight(self, node: Node) -> PrimitiveTensor | None:
        """A stored tensor, or one that is only another view of one."""
        if isinstance(node.target, Stored):
            leaf = node.target.leaf
            return leaf if isinstance(leaf, PrimitiveTensor) and leaf.dtype in FLOATS else None
        if not is_view(node):
            return None
        view = node.all_input_nodes[0] if is_result(node) else node
        source, *rest = view.args
        if any(isinstance(item, SYMBOLIC) for item in torch.utils._pytree.tree_leaves(rest)):
            return None
        op: Any = view.target
        kwargs, part = view.kwargs, node.args[1] if is_result(node) else ...
        weight = self._weight(source)  # type: ignore[arg-type]
        return self._derived(weight, "view", shape_of(node), lambda x: op(x, *rest, **kwargs)[part])

    def _derived(
        self,
        weight: PrimitiveTensor | None,
        label: str,
        shape: tuple[int, ...],
        function: Callable[[torch.Tensor], torch.Tensor],
    ) -> PrimitiveTensor | None:
        """Only of a constant: a Theta's leaf differs between the blocks that share this code."""
        if weight is None or weight not in self._constants:
            return None
        plane: Plane = weight.planes["data"].map(lambda x: function(x).contiguous(), shape)
        return self._constants.add(PrimitiveTensor(plane, name=f"{weight.name}.{label}"))
