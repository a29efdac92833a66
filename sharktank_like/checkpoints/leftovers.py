"""Sorts the stored tensors that a model has no use for into the harmless and the suspect."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from sharktank_like.support.reporting import notice
from sharktank_like.types.planar import PlanarQuantizedTensor
from sharktank_like.types.tensors import Leaf, PrimitiveTensor

_RECOMPUTED_BUFFERS = (
    ".rotary_emb.inv_freq",
    *(f".{module}.{mask}" for module in ("attn", "attention") for mask in ("bias", "masked_bias")),
)
_OTHER_BUFFERS = (
    "inv_freq",
    "original_inv_freq",
    "cos_cached",
    "sin_cached",
    "embed_positions",
    "position_ids",
    "causal_mask",
    "masked_bias",
    "_extra_state",
)


def find_leftovers(
    stored: Mapping[str, Leaf], used: Collection[str], skipped: Mapping[str, str]
) -> list[str]:
    """Those that nothing explains. The ones that the family skips get a notice."""
    leftovers, by_reason = [], defaultdict(list)
    for name in stored:
        if name in used or name.endswith(_RECOMPUTED_BUFFERS) or _is_idle_bias(name, stored):
            continue
        reason = next((why for pattern, why in skipped.items() if fnmatchcase(name, pattern)), None)
        if reason is None:
            leftovers.append(name)
        else:
            by_reason[reason].append(name)
    for reason, names in by_reason.items():
        notice(f"{len(names)} tensors are not used, such as {names[0]}: {reason}")
    return leftovers


def pass_over_harmless(leftovers: list[str], own_prefixes: tuple[str, ...]) -> list[str]:
    """Returns the rest: what lies in the model's own blocks and modules, and is not a buffer.

    That would be a scale, a bias or a block, without which the weights make another model.
    """
    buffers = {name for name in leftovers if name.rpartition(".")[2] in _OTHER_BUFFERS}
    harmless = [name for name in leftovers if name in buffers or not name.startswith(own_prefixes)]
    if harmless:
        notice(
            f"{len(harmless)} tensors are not used, such as {', '.join(harmless[:3])}: "
            "the language model has no place for them"
        )
    return [name for name in leftovers if name not in buffers and name.startswith(own_prefixes)]


def _is_idle_bias(name: str, stored: Mapping[str, Leaf]) -> bool:
    """AutoGPTQ gives every layer that it quantizes a bias, of zeros if the model has none."""
    bias, weight = stored[name], stored.get(name.removesuffix("bias") + "weight")
    is_added = isinstance(weight, PlanarQuantizedTensor) and name.endswith(".bias")
    return is_added and isinstance(bias, PrimitiveTensor) and not bias.as_torch().any()
