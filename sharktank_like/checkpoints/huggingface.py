"""Reads a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path

from sharktank_like.checkpoints.quantized import assemble
from sharktank_like.checkpoints.safetensors_files import read_safetensors
from sharktank_like.models.decoder import Model
from sharktank_like.models.families import FAMILIES
from sharktank_like.models.families.settings import Settings
from sharktank_like.models.families.translation import Translation
from sharktank_like.models.nodes import find_problems, guarded, slots_of
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import read_json
from sharktank_like.support.records import from_json
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import Tokenizer
from sharktank_like.types.dataset import Dataset
from sharktank_like.types.tensors import Leaf
from sharktank_like.types.theta import Theta

_RECOMPUTED_BUFFERS = (".rotary_emb.inv_freq",)
_QUANTIZERS = ("q_input", "q_cache")
_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def translate_config(folder: Path) -> Translation:
    if (folder / "manifest.json").exists() and (folder / "model.mlir").exists():
        raise InputError(f"{folder} is a bundle; this needs the checkpoint or dataset behind it")
    path = folder / "config.json"
    config = Settings(read_json(path), str(path))
    return config.choice("model_type", FAMILIES)(config)


def read_folder(folder: Path) -> Dataset:
    translation = translate_config(folder)
    theta = _rename(assemble(folder, read_safetensors(folder)), translation, folder)
    tokenizer = Tokenizer.from_folder(folder)
    if tokenizer is None and (folder / "tokenizer.model").exists():
        notice(f"{folder} has a tokenizer.model but no tokenizer.json, so only token ids will work")
    return Model(translation.decoder, theta, tokenizer, _end_tokens(folder)).to_dataset()


def _rename(tensors: dict[str, Leaf], translation: Translation, folder: Path) -> Theta:
    theirs = _checkpoint_names(translation)
    ours = {their_name: name for name, their_name in theirs.items()}
    leaves = {name: tensors[theirs[name]] for name in theirs if theirs[name] in tensors}
    if translation.tied:
        _tie(leaves)

    slots = {
        name: replace(
            slot, required=slot.shape is not None and not (name == _HEAD and translation.tied)
        )
        for name, slot in slots_of(translation.decoder.nodes()).items()
        if name in theirs
    }
    labels = {name: f"{their_name} ({name})" for name, their_name in theirs.items()}
    leftovers = [
        f"{name} is not part of this model"
        for name in tensors
        if name not in ours and not name.endswith(_RECOMPUTED_BUFFERS)
    ]
    problems = [*find_problems(leaves, slots, labels), *leftovers]
    raise_problems(f"the weights in {folder} do not fit its config.json", problems)
    return Theta({name: guarded(leaves[name], labels[name]) for name in slots if name in leaves})


def _checkpoint_names(translation: Translation) -> dict[str, str]:
    return {
        f"{node.format(block)}.{key}": f"{module.format(block)}.{key}"
        for block in range(len(translation.decoder.blocks))
        for node, module in translation.names.items()
        for key in (("weight", "bias") if node in translation.biased else ("weight",)) + _QUANTIZERS
    }


def _tie(leaves: dict[str, Leaf]) -> None:
    """A tied table may be stored under either name, or under both."""
    if _HEAD not in leaves:
        return
    head, embedding = leaves[_HEAD], leaves.setdefault(_EMBEDDING, leaves[_HEAD])
    if head is embedding or _hold_the_same(head, embedding):
        del leaves[_HEAD]
    else:
        notice("the config ties the head to the embedding, but the stored head differs; using it")


def _hold_the_same(a: Leaf, b: Leaf) -> bool:
    pairs = zip(a.planes.values(), b.planes.values(), strict=False)
    return a.plane_types == b.plane_types and all(p.load().equal(q.load()) for p, q in pairs)


def _end_tokens(folder: Path) -> tuple[int, ...]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        tokens = read_json(path).get("eos_token_id") if path.exists() else None
        if tokens is not None:
            tokens = tokens if isinstance(tokens, list) else [tokens]
            return from_json(tuple[int, ...], tokens, f"{path}: eos_token_id")
    return ()
