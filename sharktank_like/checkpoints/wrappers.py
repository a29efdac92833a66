"""Takes out of tensors' names what the wrappers of a training run put in."""

from collections.abc import Mapping
from pathlib import Path

from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice
from sharktank_like.types.tensors import InferenceTensor

# Of torch.compile, DistributedDataParallel, activation checkpointing and FSDP.
_WRAPPERS = ("_orig_mod", "module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# A trainer may hold the whole model under the name that the model gives its own body.
_BODIES = ("model.", "transformer.")


def unwrapped(tensors: Mapping[str, InferenceTensor], origin: Path) -> dict[str, InferenceTensor]:
    names = {stored: _without_wrappers(stored) for stored in tensors}
    for body in _BODIES:
        if any(name.startswith(2 * body) for name in names.values()):
            names = {stored: name.removeprefix(body) for stored, name in names.items()}
    stored_as: dict[str, str] = {}
    for stored, name in names.items():
        if stored_as.setdefault(name, stored) != stored:
            raise InputError(f"{origin} holds {name} twice, as {stored_as[name]} and as {stored}")
    if changed := [stored for stored, name in names.items() if stored != name]:
        notice(
            f"{len(changed)} tensors of {origin} were saved inside a wrapper; "
            f"reading {changed[0]} as {names[changed[0]]}, and so on"
        )
    return {name: tensors[stored] for name, stored in stored_as.items()}


def _without_wrappers(name: str) -> str:
    *modules, key = name.split(".")
    return ".".join([*(module for module in modules if module not in _WRAPPERS), key])
