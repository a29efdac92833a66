"""Does to an adapter's changes what import did to the weights: unfusing, transposing and so on."""

from dataclasses import dataclass
from typing import Any

import torch

from sharktank_like.checkpoints.lora.changes import Change, LowRank, misfit
from sharktank_like.checkpoints.renaming import reshaped
from sharktank_like.models.families.translation import Module
from sharktank_like.support.errors import InputError
from sharktank_like.types.planes import Plane
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor


@dataclass(frozen=True)
class Placed:
    """The changes to one leaf, as the checkpoint's module has them: one, or one for each expert."""

    module: Module
    label: str
    changes: list[Change]

    @property
    def is_per_expert(self) -> bool:
        return "{expert}" in self.module.name

    def as_ours(self, key: str) -> list[Change]:
        """`key` is `weight` or `bias`."""
        return [self._reshaped(change, key) for change in self.changes]

    def _reshaped(self, change: Change, key: str) -> Change:
        module, update = self.module, change.low_rank
        is_converted = module.convert is not None or module.columns is not None
        if (module.unit_rows and update) or (change.tokens and (module.unit_rows or is_converted)):
            raise InputError(f"the model rescales the rows of {self.label}, so none can be updated")
        base, copy, added = (
            tensor and self._imported(tensor, key)
            for tensor in (change.base, change.copy, change.added)
        )
        if update and is_converted:
            return Change(base, copy, added=self._converted(update))
        if update and module.bare and module.transposed:  # a layer's factors are [out, in] anyway
            update = update.transposed()
        if update and module.rows:
            if update.shape[-2] != module.rows.total:
                raise misfit(self.label, update.shape[-2:], (module.rows.total, update.shape[-1]))
            update = update.take_rows(module.rows.picked)
        return Change(base, copy, update, added, change.tokens)

    def _imported(self, tensor: InferenceTensor, key: str = "weight") -> Any:
        if not tensor.shape and not self.module.convert:
            raise InputError(f"{self.label} is a scalar")
        return reshaped(tensor.named(self.label), self.module, key)

    def _converted(self, update: LowRank) -> InferenceTensor:
        """The update as a whole, which can be converted by itself if the conversion is linear."""
        if update.magnitude is not None:
            raise InputError(f"DoRA needs whole rows of {self.label}, which import takes apart")
        is_flipped = self.module.transposed and not self.module.bare
        dense = (update.transposed() if is_flipped else update).dense()

        def load() -> torch.Tensor:
            values = dense.as_torch()
            once, twice = (self._imported(PrimitiveTensor(values * n)).as_torch() for n in (1, 2))
            if not torch.allclose(twice, 2 * once):
                raise InputError(f"import changes {self.label} in a way that LoRA cannot follow")
            return once

        return PrimitiveTensor(Plane(self._imported(dense).shape, torch.float32, load))
