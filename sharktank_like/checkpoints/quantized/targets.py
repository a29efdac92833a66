"""Which target of a compressed-tensors config a module falls under, in that library's order."""

import re
from collections.abc import Iterable

from sharktank_like.checkpoints.quantized.modules import FLOATS, StoredModule
from sharktank_like.models.families import known_families
from sharktank_like.models.families.settings import Settings

_TABLES = ("embed_tokens", "word_embeddings", "wte", "wpe")
_OTHER_MATRICES = ("gate", "c_attn", "c_proj", "c_fc")  # routers, and GPT-2's Conv1D


def read(config: Settings, key: str, default: list[str] | None = None) -> list[str]:
    targets = config.get(key, default)
    if not isinstance(targets, list) or not all(map(_is_target, targets)):
        config.refuse(key, "it should list names, classes and valid patterns")
    return targets


def best(name: str, targets: Iterable[str]) -> str | None:
    """The module's own name comes first, then patterns, then classes; each kind alphabetically."""
    ordered, classes = sorted(targets), _classes(name)
    matches = [
        *(target for target in ordered if target == name),
        *(target for target in ordered if target[:3] == "re:" and re.match(target[3:], name)),
        *(target for target in ordered if target in classes),
    ]
    return matches[0] if matches else None


def by_subclass(name: str, targets: Iterable[str]) -> str | None:
    """A publisher's own code may have a class that we know only by the end of its name."""
    kind = _classes(name)[0]
    return min((target for target in targets if target.endswith(kind)), default=None)


def is_float_linear(module: StoredModule) -> bool:
    """Whether it has a matrix of floats, and transformers makes it a `Linear`."""
    is_other = module.name.rpartition(".")[2] in (*_TABLES, *_OTHER_MATRICES)
    is_float = module.holds("weight", FLOATS)
    return is_float and not is_other and len(module.leaves["weight"].planes["data"].shape) == 2


def _classes(name: str) -> tuple[str, ...]:
    """Those of the module in transformers, torch's own first."""
    last = name.rpartition(".")[2]
    if last in _TABLES:
        return ("Embedding", "Module")
    tables = (family.linear_classes for family in known_families().values())
    return ("Linear", "Module", *(table[last] for table in tables if last in table))


def _is_target(target: object) -> bool:
    try:
        return isinstance(target, str) and bool(target[:3] != "re:" or re.compile(target[3:]))
    except re.error:
        return False
