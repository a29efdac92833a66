"""Runs samples through a model, forwards and backwards, with one block's weights at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharktank_like import ops
from sharktank_like.models.decoder import Model
from sharktank_like.models.nodes import ExpertsNode, LinearNode, TableNode
from sharktank_like.models.step import Step
from sharktank_like.ops.registry import Interceptor, Op, intercepting
from sharktank_like.quantization.spilling import spill
from sharktank_like.quantization.subgraphs import Sample, Subgraph, best_device, subgraphs_of
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta

ThetaOf = Callable[[Subgraph], Theta]
Seed = Callable[[int, slice, Tensor], Tensor]
"""From a sample's number, some of its positions and their logits, to the gradient there."""
Watcher = Callable[[str, Tensor, Tensor, Tensor | None], None]
"""Is given a node, its input, the gradient of its result, and for a stack each row's expert."""

_LOGITS_AT_ONCE = 6 * 2**20


def fast_dtype() -> torch.dtype:
    """For products whose precision matters little. bf16 is fast only where hardware has it."""
    has_bf16 = torch.cuda.is_available() or torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if has_bf16 else torch.float32


class Weights:
    """A `ThetaOf` that decodes. The blocks' matrices get `dtype`, and the cache stays in floats."""

    def __init__(self, model: Model, dtype: torch.dtype, *, is_reused: bool = False) -> None:
        """What `is_reused` is decoded only once, into a temporary file."""
        leaves = model.theta.flatten()
        leaves.setdefault("output.weight", leaves["token_embd.weight"])
        self._leaves: dict[str, dict[str, Leaf]] = {}
        for subgraph in subgraphs_of(model.decoder):
            own = {n: x for n, x in subgraph.own(leaves).items() if not n.endswith(".q_cache")}
            decoded = dict(_decoded(subgraph, own, dtype))
            self._leaves[subgraph.prefix] = own | (spill(decoded) if is_reused else decoded)

    def __call__(self, subgraph: Subgraph) -> Theta:
        def at_hand(plane: Plane) -> Plane:
            return Plane.of(plane.load().to(device))

        device, leaves = best_device(), self._leaves[subgraph.prefix]
        return Theta({name: leaf.map_planes(at_hand) for name, leaf in leaves.items()})


def _decoded(
    subgraph: Subgraph, leaves: Mapping[str, Leaf], dtype: torch.dtype
) -> Iterator[tuple[str, Leaf]]:
    for name, leaf in leaves.items():
        node, _, key = name.rpartition(".")
        is_matrix = key == "weight" and isinstance(subgraph.nodes[node], LinearNode | ExpertsNode)
        if not isinstance(leaf, InferenceTensor) or isinstance(subgraph.nodes[node], TableNode):
            continue
        # In bf16, logits would be too coarse.
        wanted = dtype if is_matrix and subgraph.block else torch.float32
        if not isinstance(leaf, PrimitiveTensor) or leaf.dtype != wanted:
            yield name, PrimitiveTensor(Plane(leaf.shape, wanted, partial(leaf.dequantize, wanted)))


@torch.no_grad()
def forward(model: Model, theta_of: ThetaOf, samples: Sequence[list[int]]) -> list[Tensor]:
    """Each sample's residual stream after the last block."""
    streams = [Sample.of(model, tokens) for tokens in samples]
    for subgraph in subgraphs_of(model.decoder)[:-1]:
        _advance(subgraph, theta_of(subgraph), streams)
    return [sample.stream for sample in streams]


def logits_of(model: Model, head: Theta, x: Tensor, watch: Watcher | None = None) -> Tensor:
    with intercepting(products("", watch)):
        return model.decoder.head(x.to(best_device()), head, Step(), every_token=True)


def spans_of(model: Model, length: int) -> list[slice]:
    """Runs of positions whose logits take little memory."""
    step = max(1, _LOGITS_AT_ONCE // model.decoder.vocabulary_size)
    return [slice(start, start + step) for start in range(0, length, step)]


def backward(
    model: Model,
    theta_of: ThetaOf,
    samples: Sequence[list[int]],
    seed: Seed,
    watch: Watcher | None = None,
) -> Iterator[Subgraph]:
    """Yields the head and then each block, last to first, once its gradients are complete.

    A block is run again from its input, which has waited in a temporary file.
    """
    *blocks, head = subgraphs_of(model.decoder)
    streams, inputs = [Sample.of(model, tokens) for tokens in samples], []
    with torch.no_grad():
        for block in blocks:
            inputs.append(spill({str(n): PrimitiveTensor(s.stream) for n, s in enumerate(streams)}))
            _advance(block, theta_of(block), streams)
    gradients = []
    with torch.enable_grad():
        theta = theta_of(head)
        for number, sample in enumerate(streams):
            x = sample.stream.requires_grad_()
            for span in spans_of(model, x.shape[1]):
                logits = logits_of(model, theta, x[:, span], watch)
                _propagate([logits], [seed(number, span, logits.detach())])
            gradients.append(x.grad)
            sample.caches = {key: pages.requires_grad_() for key, pages in sample.caches.items()}
    yield head
    for index, block in reversed(list(enumerate(blocks))):
        with torch.enable_grad():
            theta = theta_of(block)
            for number, stored in enumerate(inputs.pop().values()):
                x = stored.planes["data"].load().requires_grad_()
                sample = replace(streams[number], stream=x, caches=dict(streams[number].caches))
                with intercepting(products(block.prefix, watch)):
                    results = [block.run(sample, theta, best_device())[0].cpu()]
                wanted = [gradients[number]]
                if index in sample.caches:  # later blocks have read its keys and values
                    results.append(sample.caches[index])
                    wanted.append(streams[number].caches[index].grad)
                _propagate(results, wanted)
                gradients[number] = x.grad
        yield block


def _propagate(results: Sequence[Tensor], gradients: Sequence[Any]) -> None:
    """The graph is kept, as every sample shares the part of it that makes the weights."""
    torch.autograd.backward(results, gradients, retain_graph=True)


def _advance(block: Subgraph, theta: Theta, samples: Sequence[Sample]) -> None:
    with intercepting(products(block.prefix, None)):
        for number, sample in enumerate(samples, 1):
            sample.stream = block.run(sample, theta, best_device())[0].cpu()
            if not sample.stream.square().sum().isfinite():
                raise InputError(
                    f"calibration sample {number} overflows f32 in {block.prefix.rstrip('.')}; "
                    "the weights are damaged"
                )


def products(prefix: str, watch: Watcher | None) -> Interceptor:
    """Multiplies in the weight's own type. A gradient passes the rounding of an input unchanged."""

    def intercept(op: Op[..., Any], arguments: dict[str, Any]) -> Any:
        if op is not ops.fused_linear and op is not ops.expert_linear:
            return op.definition(**arguments)
        x, experts, results = arguments["x"], arguments.get("experts"), []
        if arguments["quantizer"] is not None:
            with torch.no_grad():
                noise = ops.quantize(x, arguments["quantizer"], arguments["amax"]) - x
            x = x + noise
        for number, weight in enumerate(arguments["weights"]):
            y = multiply(x, weight.as_torch(), experts)
            if watch is not None and y.requires_grad:
                node = prefix + weight.name.removesuffix(".weight")
                y.register_hook(
                    lambda gradient, node=node: watch(node, x.detach(), gradient, experts)
                )
            bias = arguments["biases"][number] if experts is None else None
            results.append(y if bias is None else y + bias.dequantize())
        return results

    return intercept


def multiply(x: Tensor, weight: Tensor, experts: Tensor | None) -> Tensor:
    """`x @ weight.T` as f32, or for a stack, each row by its expert's matrix."""
    x = x.to(weight.dtype)
    if experts is None:
        return (x @ weight.T).float()
    y, matrices = x.new_zeros(*x.shape[:-1], weight.shape[1]), weight.unbind()
    for expert in experts.unique().tolist():
        y[experts == expert] = x[experts == expert] @ matrices[expert].T
    return y.float()
