"""Reads an adapter's folder, and sorts its tensors by the parameter that each changes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, folder_of
from sharktank_like.checkpoints.hf.safetensors_files import read_safetensors
from sharktank_like.checkpoints.lora.changes import Change, LowRank
from sharktank_like.checkpoints.lora.options import LoraOptions, read_options
from sharktank_like.checkpoints.torch.files import read_torch_file
from sharktank_like.checkpoints.wrappers import unwrapped
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError
from sharktank_like.support.files import PathLike, refuse_unfinished
from sharktank_like.types.planes import Plane, Shape
from sharktank_like.types.tensors import PrimitiveTensor

Stacks = Callable[[str], Mapping[str, Shape]]
"""From a module's name, its parameters that are stacks of experts, with their shapes."""

_PREFIX = "base_model.model."
_OWN = re.compile(
    r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.default)?(?:\.weight|(\.bias))?"
)
_WRAPPED = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.|$)")
_COPIED = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_MAGNITUDE, _BIAS, _TOKENS = "lora_magnitude_vector", "lora_B.bias", "trainable_tokens_delta"


@dataclass(frozen=True)
class Adapter:
    name: str
    """As the user gave it."""
    folder: Path
    options: LoraOptions
    tensors: Mapping[str, Plane]

    def changes(self, stacks: Stacks = lambda _: {}) -> dict[str, Change]:
        """By the names of the model's parameters."""
        fields: dict[str, dict[str, Any]] = defaultdict(dict)
        own: dict[str, dict[str, Plane]] = defaultdict(dict)
        for name, plane in self.tensors.items():
            if match := _OWN.fullmatch(name):
                own[match[1]][match[2] + (match[3] or "")] = plane
            else:
                field = "copy" if self._is_copy(name) else "base"
                fields[_COPIED.sub("", _WRAPPED.sub("", name))][field] = PrimitiveTensor(plane)
        stacked = {}
        for holder, parts in own.items():
            module = _WRAPPED.sub("", holder)
            if parts.keys() == {_TOKENS}:
                fields[f"{module}.weight"]["tokens"] = self._token_indices(module), parts[_TOKENS]
            elif shapes := stacks(module):
                name, update = self._of_stack(module, parts, shapes)
                stacked[name] = update, shapes[name.rpartition(".")[2]]
            else:
                update = fields[f"{module}.weight"]["low_rank"] = self._of_matrix(module, parts)
                if _BIAS in parts:
                    fields[f"{module}.bias"]["added"] = _scaled(parts[_BIAS], update.scale)
        for name, update in self._oriented(stacked).items():
            fields[name]["low_rank"] = update
        return {name: Change(**values) for name, values in fields.items()}

    def _is_copy(self, name: str) -> bool:
        if _COPIED.search(name) or _WRAPPED.search(name):
            return bool(_COPIED.search(name))
        return any(f"{module}." in name for module in self.options.modules_to_save)

    def _token_indices(self, module: str) -> tuple[int, ...]:
        for ending, indices in self.options.token_indices.items():
            if module.endswith(ending):
                return indices
        raise self._error(f"trainable_token_indices does not say which rows of {module} it holds")

    def _of_matrix(self, module: str, parts: Mapping[str, Plane]) -> LowRank:
        is_table = any("embedding" in part for part in parts)
        is_parameter = f"{module}.weight".endswith(self.options.target_parameters)
        target = f"{module}.weight" if is_parameter else module
        b, a = self._factors(module, parts, self.options.rank_of(target), is_table=is_table)
        magnitude = parts.get(_MAGNITUDE)
        if magnitude is not None:
            if math.prod(magnitude.shape) != b.shape[0]:
                raise self._error(f"{module}.{_MAGNITUDE} should have {b.shape[0]} values")
            magnitude = magnitude.map(lambda data: data.flatten(), b.shape[:1])
        update = LowRank(b, a, self.options.scale_of(target), magnitude)
        return update.transposed() if is_table else update

    def _of_stack(
        self, module: str, parts: Mapping[str, Plane], shapes: Mapping[str, Shape]
    ) -> tuple[str, LowRank]:
        """The tensors' names do not tell which of a module's stacks they are for. Sizes do."""
        if parts.keys() != {"lora_A", "lora_B"}:
            raise self._error(f"{module} should have lora_A and lora_B, not {', '.join(parts)}")
        sizes = sorted((*parts["lora_B"].shape[:1], *parts["lora_A"].shape[1:]))
        fitting = [key for key, shape in shapes.items() if sorted(shape[1:]) == sizes]
        if len(fitting) != 1:
            raise self._error(f"the sizes {sizes} do not single out a stack of experts in {module}")
        name, count = f"{module}.{fitting[0]}", shapes[fitting[0]][0]
        rank = self.options.rank_of(name)
        b, a = self._factors(name, parts, rank * count)
        left = b.map(
            lambda data: data.unflatten(1, (rank, count)).movedim(2, 0), (count, b.shape[0], rank)
        )
        right = a.map(lambda data: data.unflatten(0, (count, rank)), (count, rank, a.shape[1]))
        return name, LowRank(left, right, self.options.scale_of(name))

    def _oriented(self, stacked: Mapping[str, tuple[LowRank, Shape]]) -> dict[str, LowRank]:
        """Which way round they are depends on PEFT's version, but is the same for all."""
        flipped = {u.shape != shape for u, shape in stacked.values() if shape[1] != shape[2]}
        if stacked and len(flipped) != 1:
            name = next(iter(stacked))
            raise self._error(f"nothing tells which side of {name} lora_A is for")
        return {n: u.transposed() if True in flipped else u for n, (u, _) in stacked.items()}

    def _factors(
        self, module: str, parts: Mapping[str, Plane], rank: int, *, is_table: bool = False
    ) -> tuple[Plane, Plane]:
        """B and A as matrices, which those of a convolution are not."""
        names = [f"lora_{'embedding_' * is_table}{letter}" for letter in "BA"]
        needed = {*names, *[_MAGNITUDE] * self.options.use_dora}
        if missing := sorted(needed - parts.keys()):
            raise self._error(f"{module}.{missing[0]} is missing")
        if extra := sorted(parts.keys() - needed - {_BIAS}):
            raise self._error(f"{ADAPTER_CONFIG} does not call for {module}.{extra[0]}")
        b, a = (_as_matrix(parts[name]) for name in names)
        if not b.shape[1] == a.shape[0] == rank:
            raise self._error(
                f"the factors of {module} are {list(b.shape)} and {list(a.shape)}, but `r` and "
                f"`rank_pattern` give it the rank {rank}"
            )
        return b, a

    def _error(self, problem: str) -> InputError:
        return InputError(f"the adapter {self.name} cannot be merged: {problem}")


def read_adapter(source: PathLike) -> Adapter:
    if hub.is_name(source):
        folder = hub.download_adapter(str(source))
    else:
        folder = folder_of(hub.snapshot_in(as_path(source, "lora")))
    if not (folder / ADAPTER_CONFIG).exists():
        problem = f"it has no {ADAPTER_CONFIG}" if folder.exists() else "it does not exist"
        problem = "give the folder that PEFT saved" if folder.is_file() else problem
        raise InputError(f"{source} is not a PEFT adapter: {problem}")
    options = read_options(folder / ADAPTER_CONFIG)
    return Adapter(str(source), folder, options, _read_tensors(folder))


def _read_tensors(folder: Path) -> dict[str, Plane]:
    safe, pickled = ADAPTER_WEIGHTS
    if (folder / safe).exists():
        stored = read_safetensors(folder, safe)
    elif (folder / pickled).exists():
        stored = read_torch_file(folder / pickled)
    else:
        refuse_unfinished(folder, "*")
        raise InputError(f"{folder} has neither {safe} nor {pickled}")
    if not stored:
        raise InputError(f"the adapter in {folder} holds no tensors; save it again")
    planes = {}
    for name, tensor in unwrapped(stored, folder).items():
        if tensor.dtype.itemsize == 1:
            raise InputError(f"{name} in {folder} is {tensor.describe()}; save it unquantized")
        planes[name.removeprefix(_PREFIX)] = tensor.planes["data"].guard(f"{name} in {folder}")
    return planes


def _as_matrix(plane: Plane) -> Plane:
    shape = (math.prod(plane.shape[:1]), math.prod(plane.shape[1:]))
    return plane.map(lambda data: data.reshape(shape), shape)


def _scaled(plane: Plane, scale: float) -> PrimitiveTensor:
    return PrimitiveTensor(plane.map(lambda data: data.float() * scale, dtype=torch.float32))
