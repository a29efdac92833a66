"""Finds the modules that an adapter names among a decoder's nodes, by the family's name table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.folder import translate, translate_config
from sharktank_like.checkpoints.lora.adapter import Adapter
from sharktank_like.checkpoints.lora.bases import base_of
from sharktank_like.checkpoints.lora.changes import Change
from sharktank_like.checkpoints.lora.reshaping import Placed
from sharktank_like.checkpoints.writing.config import find_config
from sharktank_like.models.decoder import Decoder, Model
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Module, Translation, pattern_of
from sharktank_like.models.nodes import ExpertsNode
from sharktank_like.support.arguments import as_path
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.reporting import notice
from sharktank_like.types.planes import Shape

_BARE_SUFFIXES = {"weight": "", "bias": "_bias"}
# These vary with the class that was trained, and with the version of transformers.
_OUTER_NAMES = re.compile(r"^((model|transformer|language_model)\.)+")


def place_changes(model: Model, adapter: Adapter) -> dict[str, Placed]:
    """By our leaves' names. Whatever finds no place is refused."""
    problems: list[str] = []
    for find in (_own_translation, _translation_of_base)[: 1 if model.source_config else 2]:
        try:
            translation = find(model, adapter)
        except InputError as error:
            problems.append(str(error))
            continue
        placed, unknown = _place(model.decoder, translation, adapter)
        skipped = {name: why for name in unknown if (why := _why_skipped(name, translation))}
        problems = [f"{name} is not part of this model" for name in unknown if name not in skipped]
        if not problems:
            if skipped:
                name, why = next(iter(skipped.items()))
                notice(
                    f"{len(skipped)} of the adapter's changes are not used, such as {name}: {why}"
                )
            break
    raise_problems(f"the adapter {adapter.name} does not fit the model", problems)
    return placed


def _own_translation(model: Model, adapter: Adapter) -> Translation:
    """A GGUF file has no config, but most families can state one."""
    if model.source_config:
        return translate(Settings(model.source_config, "source_config"))
    try:
        return find_config(model)[1]
    except InputError:
        raise InputError("the model has no Hugging Face config that names its modules") from None


def _translation_of_base(model: Model, adapter: Adapter) -> Translation:
    folder = adapter.folder
    try:
        if not (folder / "config.json").exists():
            base = base_of(folder)
            folder = hub.download(base, weights=False) if hub.is_name(base) else as_path(base, "it")
        return translate_config(folder)
    except InputError as error:
        raise InputError(
            f"the config of the adapter's base is not at hand ({error}); put its config.json in "
            "the adapter's folder"
        ) from None


def _place(
    decoder: Decoder, translation: Translation, adapter: Adapter
) -> tuple[dict[str, Placed], list[str]]:
    """Also the names that found no place."""
    stacks: dict[str, dict[str, Shape]] = defaultdict(dict)
    nodes = decoder.nodes()
    for name, module in _modules(decoder, translation):
        if isinstance(node := nodes[name], ExpertsNode) and module.bare:
            sizes = (module.rows.total if module.rows else node.outputs, node.inputs)
            holder, _, key = _inner(module.name).rpartition(".")
            stacks[holder][key] = (node.count, *(sizes[::-1] if module.transposed else sizes))
    changes = adapter.changes(lambda module: stacks.get(_inner(module), {}))
    theirs = {_inner(name): name for name in changes}
    placed, used = {}, set()
    for name, module in _modules(decoder, translation):
        node = nodes[name]
        count = node.count if isinstance(node, ExpertsNode) and "{expert}" in module.name else 1
        for key in (key for key in _BARE_SUFFIXES if key in node.slots()):
            pattern = _inner(module.name + (_BARE_SUFFIXES[key] if module.bare else f".{key}"))
            found = [theirs.get(pattern.format(expert=number)) for number in range(count)]
            if any(found) and f"{name}.{key}" not in placed:
                each = [changes[one] if one else Change() for one in found]
                placed[f"{name}.{key}"] = Placed(module, next(filter(None, found)), each)
                used.update(found)
    return placed, [name for name in changes if name not in used]


def _modules(decoder: Decoder, translation: Translation) -> Iterator[tuple[str, Module]]:
    for name in decoder.nodes():
        if name in translation.names or pattern_of(name) in translation.names:
            yield from ((name, module) for module in translation.modules_of(name))


def _inner(name: str) -> str:
    return _OUTER_NAMES.sub("", name)


def _why_skipped(name: str, translation: Translation) -> str | None:
    patterns = translation.skipped.items()
    return next((why for each, why in patterns if fnmatchcase(_inner(name), _inner(each))), None)
