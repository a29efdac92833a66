"""Rounds the operands of products as far as the target's fast instructions need.

This changes the mathematics a little, so validation replays the graph that comes of it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from sharktank_like import ops
from sharktank_like.export.graphs.nodes import (
    Call,
    calls,
    insert_call,
    is_result,
    remove_unused,
    substitute_call,
    value_of,
)
from sharktank_like.ops.kernels.cpu.integers import LONGEST_STEP, has_integer_product
from sharktank_like.ops.kernels.shared.channels import is_scaled_per_channel
from sharktank_like.ops.registry import Target
from sharktank_like.types.quantizers import BlockQuantizer, NarrowQuantizer


def round_to_int8(
    graph: Graph, target: Target, cuts_of: Callable[[Node, int], list[int]]
) -> list[str]:
    """For integer weights on a CPU. `cuts_of` tells where ranks divide a layer's input."""
    rounded = []
    for node, given in calls(graph, ops.fused_linear):
        weight = given["weights"][0]
        is_wanted = given["quantizer"] is None and has_integer_product(target, weight)
        width, length = weight.shape[-1], BlockQuantizer.LENGTH
        cuts = cuts_of(node, width)
        if is_wanted and all(cut % length == 0 for cut in cuts):
            if is_scaled_per_channel(weight):  # then fewer scales are faster
                length = max(length, math.gcd(LONGEST_STEP, width, *cuts))
            is_narrow = is_scaled_per_channel(weight) and "avx512vnni" not in target.features
            quantizer = (NarrowQuantizer if is_narrow else BlockQuantizer)(length)
            node.target, _ = Call.of(ops.fused_linear, given | {"quantizer": quantizer})
            rounded.append(weight.name.removesuffix(".weight"))
    return rounded


def round_to_16_bits(graph: Graph, target: Target, dtype: torch.dtype) -> None:
    """No matrix instruction takes f32. Everything between the products stays as it is."""
    converted: dict[Node, Node] = {}

    def narrow(x: Node, before: Node) -> Node:
        if x not in converted:
            converted[x] = _before_widening(x, dtype) or _convert(before, x, dtype)
        return converted[x]

    for node, given in calls(graph, ops.attend):
        if value_of(given["q"]).dtype == torch.float32:
            given |= {key: narrow(given[key], node) for key in "qkv"}
            (y,) = insert_call(node, ops.attend, [value_of(given["q"])], **given)
            substitute_call(node, [_convert(node, y, torch.float32)])
    for node, given in calls(graph, ops.fused_linear):
        if value_of(given["x"]).dtype == torch.float32 and not _takes_codes(target, given):
            given |= {"x": narrow(given["x"], node), "dtype": given["dtype"] or torch.float32}
            substitute_call(node, insert_call(node, ops.fused_linear, value_of(node), **given))
    _round_in_products(graph)
    remove_unused(graph)


def _takes_codes(target: Target, given: dict[str, Any]) -> bool:
    quantizer, codes = given["quantizer"], given["weights"][0].dtype
    is_native = "fp8" in target.features and codes == torch.float8_e4m3fn
    return quantizer is not None and quantizer.dtype == codes and is_native


def _convert(before: Node, x: Node, dtype: torch.dtype) -> Node:
    return insert_call(before, ops.convert, [value_of(x).to(dtype)], x=x, dtype=dtype)[0]


def _call_behind(x: Node, function: Any) -> tuple[Node, dict[str, Any]] | None:
    node = x.all_input_nodes[0] if is_result(x) else x
    is_it = isinstance(node.target, Call) and node.target.function is function
    return (node, node.target.arguments(node.args)) if is_it else None  # type: ignore[union-attr]


def _before_widening(x: Node, dtype: torch.dtype) -> Node | None:
    found = _call_behind(x, ops.convert)
    return found[1]["x"] if found and value_of(found[1]["x"]).dtype == dtype else None


def _round_in_products(graph: Graph) -> None:
    """A product whose result is only converted gives that type itself."""
    for node, given in calls(graph, ops.convert):
        found = _call_behind(given["x"], ops.fused_linear)
        if found and len(given["x"].users) == len(value_of(found[0])) == 1:
            product, arguments = found[0], found[1] | {"dtype": given["dtype"]}
            substitute_call(
                node, insert_call(product, ops.fused_linear, value_of(node), **arguments)
            )
