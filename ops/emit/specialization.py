"""A Triton function with its types and constants filled in. Bundles keep these records."""

from dataclasses import dataclass
from typing import Any, Literal

Role = Literal["input", "updated", "output", "optional"]
"""An optional output is written only under the scalar `keep`."""

_SCRATCH_POINTERS = 2


@dataclass(frozen=True)
class Pointer:
    name: str
    type: str
    """Of an element, as Triton calls it."""
    role: Role
    fixed_bytes: int
    sizes: tuple[int, ...]
    """Which of the launch's scalars multiply `fixed_bytes` to give the tensor's size."""


@dataclass(frozen=True)
class Specialization:
    function: str
    pointers: tuple[Pointer, ...]
    scalars: tuple[str, ...]
    constants: dict[str, Any]
    warps: int
    stages: int

    @property
    def scalar_count(self) -> int:
        """After its own, a launch passes its tensors' sizes, which the interpreter checks against.

        On a GPU, two of those stand in for the scratch pointers that Triton adds and never uses.
        """
        sizes = {size for pointer in self.pointers for size in pointer.sizes}
        return len(self.scalars) + max(_SCRATCH_POINTERS, len(sizes))


@dataclass(frozen=True)
class KernelSources:
    """A bundle's `kernels.json`: all that the interpreter needs to run its kernels."""

    source: str
    kernels: dict[str, Specialization]
