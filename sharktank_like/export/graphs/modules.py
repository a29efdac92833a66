"""A whole torch module as a graph, the same for export and for validation."""

import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils import _pytree as pytree

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.manifest import ABI_TYPE_NAMES
from sharktank_like.bundle.module_options import ROWS
from sharktank_like.export.graphs.capture import Captured, capture
from sharktank_like.export.graphs.constants import Constants
from sharktank_like.export.graphs.nodes import Stored, copy_of, name_of, value_of
from sharktank_like.export.graphs.recording import Recorder
from sharktank_like.export.graphs.rounding import round_to_16_bits, round_to_int8
from sharktank_like.export.graphs.splitting import styles_of
from sharktank_like.ops.registry import Target
from sharktank_like.sharding.cuts import even_cuts
from sharktank_like.support.errors import ArgumentError, InputError
from sharktank_like.support.reporting import timed
from sharktank_like.types.dtypes import dtype_name, parse_dtype
from sharktank_like.types.theta import Theta


@dataclass(frozen=True)
class Example:
    """One call of a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def with_tensors(self, tensors: list[torch.Tensor]) -> "Example":
        """Copies them, since the module may change them, and one may be given twice."""
        given = (t.detach().cpu().clone(memory_format=torch.contiguous_format) for t in tensors)
        return Example(
            *pytree.tree_map_only(torch.Tensor, lambda _: next(given), (self.args, self.kwargs))
        )

    def by_name(self, module: torch.nn.Module) -> dict[str, Any]:
        names = inspect.signature(module.forward).parameters
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def results_of(self, module: torch.nn.Module) -> list[torch.Tensor]:
        own = self.with_tensors(self.tensors)
        with torch.no_grad():
            leaves = pytree.tree_leaves(module(*own.args, **own.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class ModuleGraph:
    captured: Captured
    """With the module's own mathematics."""
    graph: Graph
    """With the rounding that export adds."""
    constants: Constants
    styles: dict[str, str]
    """How tensor parallelism splits each linear layer that it does."""
    operand_dtype: str
    rounded_inputs: tuple[str, ...]

    @functools.cached_property
    def dtypes(self) -> set[torch.dtype]:
        values = (node.meta.get("val") for node in self.graph.nodes)
        return {value.dtype for value in values if isinstance(value, torch.Tensor)}


def graph_of_module(
    module: torch.nn.Module,
    example: Example,
    dynamic_shapes: Any,
    target: Target,
    options: ExportOptions,
    plan: Mapping[str, str],
) -> ModuleGraph:
    require_callable(module, example)
    recorder, size = Recorder(target, Constants({})), options.tensor_parallelism_size
    own = example.with_tensors(example.tensors)
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows only the originals
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, example.args, example.kwargs)
    with timed("Tracing the module"), _watching_thetas(module, recorder):
        captured = capture(module, own.args, own.kwargs, dynamic_shapes, recorder)
    graph = copy_of(captured.graph)
    styles = styles_of(graph, plan, size)

    def cuts_of(node: Node, width: int) -> list[int]:
        cuts = even_cuts(width, size) if styles.get(node.meta["module"]) == ROWS else []
        return [cut.start for cut in cuts]

    rounded = [] if options.exact else round_to_int8(graph, target, cuts_of)
    operands = _operand_dtype(target, options)
    if operands != "float32":
        round_to_16_bits(graph, target, parse_dtype(operands))
    _name_taps(graph)
    return ModuleGraph(captured, graph, recorder.constants, styles, operands, tuple(rounded))


def require_callable(module: torch.nn.Module, example: Example) -> None:
    try:
        inspect.signature(module.forward).bind(*example.args, **example.kwargs)
    except TypeError as error:
        raise ArgumentError(f"the example does not fit the module's forward: {error}") from None
    if not example.tensors:
        raise InputError("the example has no torch tensor among its arguments")
    for tensor in example.tensors:
        if dtype_name(tensor.dtype) not in ABI_TYPE_NAMES or tensor.numel() == 0:
            kind = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
            raise InputError(f"an argument is {kind}; a module takes no empty or 64-bit floats")


def _operand_dtype(target: Target, options: ExportOptions) -> str:
    """bfloat16 has the range of f32, so no input that the module takes can overflow it."""
    if options.activation_dtype == "bfloat16" and target.name == "vulkan":
        raise InputError("vulkan has no bfloat16 products; use float16 or float32")
    return options.activation_dtype or ("bfloat16" if "matrix" in target.features else "float32")


def _name_taps(graph: Graph) -> None:
    """Torch's own names depend on how the dynamic sizes were declared."""
    counts = Counter[str]()
    for node in graph.nodes:
        is_computed = node.op == "call_function" and not isinstance(node.target, Stored)
        dtype = getattr(value_of(node), "dtype", None)
        if is_computed and dtype is not None and dtype_name(dtype) in ABI_TYPE_NAMES:
            name = f"{node.meta['module']}:{name_of(node)}"
            counts[name] += 1
            node.meta["tap"] = name + f"#{counts[name]}" * (counts[name] > 1)


@contextmanager
def _watching_thetas(module: torch.nn.Module, recorder: Recorder) -> Iterator[None]:
    owners = (vars(submodule) for submodule in module.modules())
    found = [(own, k, v) for own in owners for k, v in own.items() if isinstance(v, Theta)]
    try:
        for own, key, theta in found:
            own[key] = recorder.watch(theta, is_constant=True)
        yield
    finally:
        for own, key, theta in found:
            own[key] = theta
