"""Tunes a quantized model's scales and norms by gradient descent on its KL divergence."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

import torch
from torch import Tensor

from sharktank_like.models.decoder import Model
from sharktank_like.models.nodes import NormNode
from sharktank_like.quantization.passes import (
    Weights,
    backward,
    fast_dtype,
    forward,
    logits_of,
    spans_of,
)
from sharktank_like.quantization.progress import Progress
from sharktank_like.quantization.selection import Plan
from sharktank_like.quantization.spilling import spill
from sharktank_like.quantization.subgraphs import Subgraph, Tensors, best_device, subgraphs_of
from sharktank_like.support.reporting import track
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor
from sharktank_like.types.theta import Theta

_RATE = 2e-3
"""Times the root of the KL divergence, which is about the size of the errors to make up for."""
_MOMENTUM, _SQUARES_MOMENTUM = 0.8, 0.95
_TOKENS_PER_STEP = 512


class Teacher:
    """The float model's predictions, which are held as its last residual streams."""

    def __init__(self, model: Model, samples: Sequence[list[int]], dtype: torch.dtype) -> None:
        self.samples, self._model, self._weights = samples, model, Weights(model, dtype)
        self._streams = forward(model, self._weights, samples)

    def head(self) -> Theta:
        return self._weights(subgraphs_of(self._model.decoder)[-1])

    @torch.no_grad()
    def logits(self, head: Theta, number: int, span: slice) -> Tensor:
        return logits_of(self._model, head, self._streams[number][:, span])

    @torch.no_grad()
    def kl_of(self, theta: Theta) -> float:
        student = Teacher(replace(self._model, theta=theta), self.samples, torch.float32)
        total, heads = 0.0, (self.head(), student.head())
        for number, tokens in enumerate(self.samples):
            for span in spans_of(self._model, len(tokens)):
                theirs = self.logits(heads[0], number, span).log_softmax(-1)
                ours = student.logits(heads[1], number, span).log_softmax(-1)
                total += float((theirs - ours).mul_(theirs.exp()).sum())
        return total / sum(map(len, self.samples))


def distill(student: Model, plan: Plan, teacher: Teacher, kl: float, progress: Progress) -> Theta:
    """One pass over the teacher's samples. `kl` is about where the student stands."""
    tuner, batches = _Tuner(student, plan, progress), _batches(teacher.samples)
    done, head = progress.find("steps"), teacher.head()
    for step in track(
        range(done.properties["count"] if done else 0, len(batches)), "Tuning scales"
    ):
        batch, tuner.step = batches[step], step

        def gradient_of(
            number: int, span: slice, logits: Tensor, batch: list[int] = batch
        ) -> Tensor:
            return logits.softmax(-1).sub_(teacher.logits(head, batch[number], span).softmax(-1))

        rate = _RATE * math.sqrt(max(kl, 0)) * min((step + 1) / 4, 1) * (1 - step / len(batches))
        samples = [teacher.samples[number] for number in batch]
        for subgraph in backward(student, tuner.theta_of, samples, gradient_of):
            tuner.update(subgraph, rate)
        progress.keep("steps", Dataset({"count": step + 1}, Theta({})))
    tuner.step = len(batches)
    return tuner.result()


def _batches(samples: Sequence[list[int]]) -> list[list[int]]:
    batches, room = list[list[int]](), 0
    for number in torch.randperm(len(samples), generator=torch.Generator().manual_seed(0)).tolist():
        if room <= 0:
            batches.append([])
            room = _TOKENS_PER_STEP
        batches[-1].append(number)
        room -= len(samples[number])
    return batches


class _Tuner:
    """Adam, on the logarithm of a factor for each scale and for each channel of a norm.

    The factors and their two moments lie on disk, in two copies that steps write in turn, so that
    a kill leaves the last whole step.
    """

    def __init__(self, student: Model, plan: Plan, progress: Progress) -> None:
        self.step, self._student, self._plan, self._progress = 0, student, plan, progress
        self._leaves = student.theta.flatten()
        self._weights = Weights(student, fast_dtype(), is_reused=True)
        self._logarithms: Tensors = {}

    def theta_of(self, subgraph: Subgraph) -> Theta:
        leaves, state = self._weights(subgraph).flatten(), self._state(subgraph)
        self._logarithms = {name: state[name][0].requires_grad_() for name in state}
        for name, logarithm in self._logarithms.items():
            stored = self._leaves[subgraph.prefix + name]
            values = _scaled(leaves[name].as_torch(), logarithm, _block_of(stored))
            # A plane that is made of a tensor would cut it off from its graph.
            leaves[name] = PrimitiveTensor(Plane(stored.shape, values.dtype, values.contiguous))
        return Theta(leaves)

    @torch.no_grad()
    def update(self, subgraph: Subgraph, rate: float) -> None:
        state, count = self._state(subgraph), self.step + 1
        for name, (logarithm, mean, squares) in state.items():
            if (gradient := self._logarithms[name].grad) is None:
                continue
            mean.lerp_(gradient, 1 - _MOMENTUM)
            squares.lerp_(gradient.square(), 1 - _SQUARES_MOMENTUM)
            size = (squares / (1 - _SQUARES_MOMENTUM**count)).sqrt_().clamp_(min=1e-20)
            logarithm.addcdiv_(mean, size, value=-rate / (1 - _MOMENTUM**count))
        self._progress.keep(f"{subgraph.prefix}{count % 2}", Dataset({}, Theta(state)))

    def result(self) -> Theta:
        leaves = dict(self._leaves)
        for subgraph in subgraphs_of(self._student.decoder):
            changed = {}
            for name, state in self._state(subgraph).items():
                leaf = leaves[subgraph.prefix + name]
                key = "data" if isinstance(leaf, PrimitiveTensor) else "scale"
                plane = leaf.planes[key]
                values = (plane.load().float() * state[0].exp().cpu()).to(plane.dtype)
                changed[subgraph.prefix + name] = leaf.with_planes(
                    leaf.shape, leaf.planes | {key: Plane.of(values)}
                )
            leaves |= spill(changed)
        return Theta(leaves)

    def _state(self, subgraph: Subgraph) -> Tensors:
        """As the current step begins."""
        kept = self._progress.find(f"{subgraph.prefix}{self.step % 2}") if self.step else None
        if kept is not None:
            leaves = kept.root_theta.flatten().items()
            return {name: leaf.as_torch().to(best_device(), copy=True) for name, leaf in leaves}
        shapes = {}
        producers = {shared.producer for shared in subgraph.inputs}
        for node, kind in subgraph.nodes.items():
            leaf = self._leaves.get(f"{subgraph.prefix}{node}.weight")
            if (
                isinstance(kind, NormNode)
                and node in producers
                and isinstance(leaf, PrimitiveTensor)
            ):
                shapes[f"{node}.weight"] = leaf.shape
            elif subgraph.prefix + node in self._plan and _has_free_scales(leaf):
                shapes[f"{node}.weight"] = leaf.planes["scale"].shape
        return {
            name: torch.zeros(3, *shape, device=best_device()) for name, shape in shapes.items()
        }


def _has_free_scales(leaf: object) -> TypeGuard[PlanarQuantizedTensor]:
    """Those of 4-bit floats are too coarse for small steps."""
    return isinstance(leaf, PlanarQuantizedTensor) and leaf.planes["scale"].dtype.itemsize > 1


def _block_of(leaf: InferenceTensor) -> tuple[int, ...]:
    return leaf.layout.planes()["scale"].block if isinstance(leaf, PlanarQuantizedTensor) else ()


def _scaled(values: Tensor, logarithm: Tensor, block: tuple[int, ...]) -> Tensor:
    """The change is added, since in bf16 a factor near 1 would be rounded to 1."""
    change = logarithm.expm1().to(values.dtype)
    for axis, size in enumerate(block, -len(block)):
        if size > 1:
            change = change.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
    return torch.addcmul(values, values, change)
