"""What an adapter does to one parameter, and the arithmetic of merging it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor


@dataclass(frozen=True)
class LowRank:
    """Adds `scale * left @ right` to a matrix, or to each of a stack."""

    left: Plane
    right: Plane
    scale: float
    magnitude: Plane | None = None
    """DoRA's: the length that each row then gets, or with `per_column`, each column."""
    per_column: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.right.shape[-1])

    def transposed(self) -> "LowRank":
        left, right = (
            plane.map(lambda data: data.mT, (*plane.shape[:-2], *plane.shape[:-3:-1]))
            for plane in (self.right, self.left)
        )
        return LowRank(left, right, self.scale, self.magnitude, not self.per_column)

    def take_rows(self, rows: torch.Tensor) -> "LowRank":
        shape = (*self.left.shape[:-2], len(rows), self.left.shape[-1])
        magnitude = self.magnitude
        if magnitude is not None and not self.per_column:
            magnitude = magnitude.map(lambda data: data[rows], (len(rows),))
        left = self.left.map(lambda data: data[..., rows, :], shape)
        return replace(self, left=left, magnitude=magnitude)

    def dense(self) -> PrimitiveTensor:
        def load() -> torch.Tensor:
            return _product(self.left.load(), self.right.load(), self.scale)

        return PrimitiveTensor(Plane(self.shape, torch.float32, load))


@dataclass(frozen=True)
class Change:
    """The fields apply in their order."""

    base: InferenceTensor | None = None
    """Takes the parameter's place in every module that shares it."""
    copy: InferenceTensor | None = None
    """Takes its place in this module alone, as with `modules_to_save`."""
    low_rank: LowRank | None = None
    added: InferenceTensor | None = None
    """For a bias, and for an update that import has to reshape."""
    tokens: tuple[tuple[int, ...], Plane] | None = None
    """Some rows' numbers, and their new values. A tied head gets them too."""

    def sharing_with(self, other: "Change") -> "Change":
        """With what reaches this module from another that has the same parameter."""
        return replace(self, base=self.base or other.base, tokens=self.tokens or other.tokens)

    def is_like(self, other: "Change") -> bool:
        """Whether two modules that share a parameter can go on sharing it."""
        ours, theirs = self._own_values(), other._own_values()
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))

    def _own_values(self) -> list[torch.Tensor]:
        saved = self.copy or self.base
        values = [] if saved is None else [saved.decode_rows(slice(None))]
        if (update := self.low_rank) is not None:
            planes = (update.left, update.right, update.magnitude)
            values += [plane.load() for plane in planes if plane is not None]
            values.append(torch.tensor(update.scale))
        return values


def merged(base: InferenceTensor, change: Change, dtype: torch.dtype, name: str) -> PrimitiveTensor:
    """Computed when it is read: in f32, some rows at a time, and rounded once."""
    start = change.copy or change.base or base
    _check_fit(start, change, name)

    def load() -> torch.Tensor:
        result = torch.empty(start.shape, dtype=dtype)
        added = change.added and change.added.map_planes(Plane.cached)
        for rows, slab in _updated(start, change.low_rank):
            result[rows] = slab if added is None else slab + added.decode_rows(rows)
        if change.tokens is not None:
            result[list(change.tokens[0])] = change.tokens[1].load().to(dtype)
        return result

    return PrimitiveTensor(Plane(start.shape, dtype, load).guard(f"{name}, once merged,"))


def merged_stack(
    base: InferenceTensor, changes: Sequence[Change], dtype: torch.dtype, name: str
) -> PrimitiveTensor:
    """With a change for each expert."""

    def experts(stack: InferenceTensor) -> Iterator[PrimitiveTensor]:
        for number, change in enumerate(changes):
            expert = merged(_expert_of(stack, number), change, dtype, name)
            if expert.shape != base.shape[1:]:
                raise misfit(name, expert.shape, base.shape[1:])
            yield expert

    def load() -> torch.Tensor:
        result = torch.empty(base.shape, dtype=dtype)
        for number, expert in enumerate(experts(base.map_planes(Plane.cached))):
            result[number] = expert.as_torch()
        return result

    list(experts(base))  # a misfit shows now, not when the weights are read
    return PrimitiveTensor(Plane(base.shape, dtype, load, guarded=True))


def misfit(name: str, theirs: Sequence[int], ours: Sequence[int]) -> InputError:
    return InputError(f"{name} is {list(theirs)} in the adapter, but {list(ours)} in the model")


def _expert_of(stack: InferenceTensor, number: int) -> PrimitiveTensor:
    def load() -> torch.Tensor:
        return stack.decode_rows(slice(number, number + 1))[0].float()

    return PrimitiveTensor(Plane(stack.shape[1:], torch.float32, load))


def _check_fit(start: InferenceTensor, change: Change, name: str) -> None:
    for part in (change.low_rank, change.added):
        if part is not None and part.shape != start.shape:
            raise misfit(name, part.shape, start.shape)
    if change.tokens is not None:
        numbers, values = change.tokens
        if values.shape != (len(numbers), *start.shape[1:]):
            raise misfit(
                f"the trained rows of {name}", values.shape, (len(numbers), *start.shape[1:])
            )
        if outside := [number for number in numbers if not 0 <= number < start.shape[0]]:
            raise InputError(
                f"trainable_token_indices has {outside[0]}, but {name} has {start.shape[0]} rows"
            )


def _updated(
    start: InferenceTensor, update: LowRank | None
) -> Iterator[tuple[slice, torch.Tensor]]:
    if update is None:
        yield from ((rows, slab.float()) for rows, slab in start.slabs())
        return
    left, right = update.left.load().float(), update.right.load().float()

    def sums() -> Iterator[tuple[slice, torch.Tensor]]:
        for rows, slab in start.slabs():
            own = right if right.dim() == 2 else right[rows]  # a stack's rows are its experts
            yield rows, slab.float() + _product(left[rows], own, update.scale)

    if update.magnitude is None:
        yield from sums()
    elif update.per_column:
        squares = torch.stack([slab.double().square().sum(0) for _, slab in sums()]).sum(0)
        factors = (update.magnitude.load() / squares.sqrt()).float()
        yield from ((rows, slab * factors) for rows, slab in sums())
    else:
        magnitude = update.magnitude.load()
        for rows, slab in sums():
            yield rows, slab * (magnitude[rows] / slab.double().norm(dim=1)).float()[:, None]


def _product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    """In f64, so that the order of its sums hardly ever shows in a bundle's fingerprint."""
    return (left.double() @ right.double()).mul_(scale).float()
