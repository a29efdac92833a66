"""What an error in a layer's result costs in KL divergence, from one backward pass.

A small change `d` of the logits costs `d @ F @ d / 2`, where F is their Fisher matrix. So with a
random gradient `g` whose covariance is F, the cost is the mean of `(g @ d)² / 2`. Propagating `g`
back gives the same for a change of any layer's result. After Kim et al., "GuidedQuant" (2025).
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sharktank_like import ops
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.passes import Seed, Weights, backward, fast_dtype, multiply
from sharktank_like.quantization.progress import Progress
from sharktank_like.quantization.statistics import sink_factors, tempering
from sharktank_like.quantization.subgraphs import Tensors, best_device, subgraphs_of
from sharktank_like.support.reporting import track
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.theta import Theta

_SLAB_ROWS = 2048
_FISHER_POWER = 0.5
_COHERENT_TOKENS = 32
"""Errors of neighbouring tokens add up before they are squared. Longer runs would be noisier."""


def layer_costs(
    model: Model, rounded: Theta, nodes: Collection[str], samples: Sequence[list[int]]
) -> dict[str, float]:
    """For each node, the KL divergence in nats if it alone were as in `rounded`."""
    squares, changes = dict.fromkeys(nodes, 0.0), dict[str, _Change]()

    def watch(node: str, x: Tensor, gradient: Tensor, experts: Tensor | None) -> None:
        if node not in squares:
            return
        if node not in changes:
            changes[node] = _Change(model.theta(node), rounded(node), x.device)
        effects = (changes[node].of_result(x, experts) * gradient).flatten(2).sum(-1)[0]
        runs = functional.pad(effects, (0, -len(effects) % _COHERENT_TOKENS))
        squares[node] += float(runs.view(-1, _COHERENT_TOKENS).sum(1).square().sum())

    passed = backward(model, Weights(model, fast_dtype()), samples, _random_gradients(), watch)
    for _ in track(range(1 + len(model.decoder.blocks)), "Weighing layers"):
        next(passed)
        changes.clear()
    return {node: total / 2 / sum(map(len, samples)) for node, total in squares.items()}


class _Change:
    """The difference is taken first, since in bf16 two results would differ by their own noise."""

    def __init__(self, before: Theta, after: Theta, device: torch.device) -> None:
        def factors(theta: Theta) -> Tensor:
            leaf = theta.optional_tensor("premul_input")
            return (leaf.dequantize() if leaf else torch.ones(())).to(device)

        old, new = (theta.tensor("weight").dequantize().to(device) for theta in (before, after))
        # The input that a node is watched with has had its old factors applied.
        self._factors = factors(after) / factors(before)
        self._quantizer = after.optional_tensor("q_input")
        self._of_weight, self._weight = (
            (new * self._factors - old).to(fast_dtype()),
            new.to(fast_dtype()),
        )

    def of_result(self, x: Tensor, experts: Tensor | None) -> Tensor:
        change = multiply(x, self._of_weight, experts)
        if self._quantizer is None:
            return change
        x = x * self._factors
        return change + multiply(ops.quantize(x, self._quantizer) - x, self._weight, experts)


class Guidance:
    """What matters to the model's predictions in each node's result, on some samples."""

    def __init__(
        self, model: Model, nodes: Collection[str], samples: Sequence[list[int]], progress: Progress
    ) -> None:
        self._starts = [0, *itertools.accumulate(map(len, samples))]
        prefixes = [subgraph.prefix for subgraph in subgraphs_of(model.decoder)]
        found = [progress.find(prefix + "guidance") for prefix in prefixes]
        parts = filter(None, found) if all(found) else _measure(model, nodes, samples, progress)
        self._theta = Theta({n: x for p in parts for n, x in p.root_theta.flatten().items()})

    def importance(self, node: str, sample: int) -> Tensor:
        """The length of the gradient, for each row that the node multiplies."""
        lengths = self._theta.tensor(node, "importance").as_torch()
        return lengths[self._starts[sample] : self._starts[sample + 1]].flatten().to(best_device())

    def fishers(self, node: str, factors: Tensor | None) -> list[Tensor]:
        """For runs of its outputs, once `factors` have divided those. Experts have none."""
        leaves = self._theta(node).flatten()
        slabs = [leaves[key].as_torch().to(best_device()) for key in leaves if key != "importance"]
        if factors is None or not slabs:
            return slabs
        parts = factors.split(list(map(len, slabs)))
        return [slab * part * part[:, None] for slab, part in zip(slabs, parts, strict=True)]


def _measure(
    model: Model, nodes: Collection[str], samples: Sequence[list[int]], progress: Progress
) -> Iterator[Dataset]:
    lengths, sums, dtype = defaultdict[str, list[Tensor]](list), Tensors(), fast_dtype()

    def watch(node: str, x: Tensor, gradient: Tensor, experts: Tensor | None) -> None:
        if node not in nodes:
            return
        lengths[node].append(gradient[0].norm(dim=-1).cpu())
        if experts is None and node != "output":  # an expert sees too few tokens, as does a word
            rows = gradient[0] * (x[0].norm(dim=1, keepdim=True) * sink_factors(x[0]))
            rows = (rows * tempering(rows.norm(dim=1, keepdim=True), _FISHER_POWER)).to(dtype)
            for number, slab in enumerate(rows.tensor_split(-(-rows.shape[1] // _SLAB_ROWS), 1)):
                name, product = f"{node}.fisher{number}", (slab.T @ slab).float()
                sums[name] = sums[name].add_(product) if name in sums else product

    passed = backward(model, Weights(model, dtype), samples, _random_gradients(), watch)
    for _ in track(range(1 + len(model.decoder.blocks)), "Weighing tokens"):
        name = next(passed).prefix + "guidance"
        sums |= {f"{node}.importance": torch.cat(parts) for node, parts in lengths.items()}
        yield progress.keep(name, Dataset({}, Theta(sums)))
        lengths.clear()
        sums.clear()


def _random_gradients() -> Seed:
    """From random signs. A sampled token's gradient has the same covariance, but is noisier."""
    generator = torch.Generator().manual_seed(0)

    def draw(number: int, span: slice, logits: Tensor) -> Tensor:
        signs = torch.randint(2, logits.shape, dtype=torch.int8, generator=generator) * 2 - 1
        probabilities = logits.softmax(-1)
        noise = probabilities.sqrt().mul_(signs.to(logits.device))
        return noise.sub_(probabilities.mul_(noise.sum(-1, keepdim=True)))

    return draw
