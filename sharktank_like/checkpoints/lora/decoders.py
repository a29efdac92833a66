"""Merges an adapter into one of our decoders. No weight of the base is read yet."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from sharktank_like.checkpoints.hf.folder import read_generation
from sharktank_like.checkpoints.lora.adapter import Adapter
from sharktank_like.checkpoints.lora.changes import Change, merged, merged_stack
from sharktank_like.checkpoints.lora.places import place_changes
from sharktank_like.checkpoints.lora.reshaping import Placed
from sharktank_like.checkpoints.tokenizers import tokenizer_files
from sharktank_like.models.decoder import Model
from sharktank_like.models.nodes import Slot, find_problems, slots_of
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.generation_config import GENERATION_FILE
from sharktank_like.support.reporting import notice
from sharktank_like.types.dataset import SCHEME, Dataset
from sharktank_like.types.tensors import InferenceTensor, PrimitiveTensor
from sharktank_like.types.theta import Theta

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"


def merge_into_dataset(dataset: Dataset, adapter: Adapter) -> Dataset:
    model = Model.of(dataset)
    _refuse_rescaled(model, adapter)
    placed, leaves = place_changes(model, adapter), model.theta.flatten()
    heading = f"the adapter {adapter.name} does not fit the model"
    try:
        decoded = _merge_leaves(leaves, placed, slots_of(model.decoder.nodes()))
    except InputError as error:
        raise InputError(f"{heading}: {error}") from None
    model = _with_vocabulary(model, leaves[_EMBEDDING].shape[0])
    labels = {name: f"{each.label} ({name})" for name, each in placed.items()}
    raise_problems(heading, list(find_problems(leaves, slots_of(model.decoder.nodes()), labels)))
    if decoded:
        notice(
            f"{len(decoded)} quantized tensors, such as {decoded[0]}, are decoded to merge "
            f"{adapter.name}, and stay floats unless a scheme rounds them again. If AWQ or "
            "SmoothQuant rescaled this base, only an adapter that was trained on it fits"
        )
    model = _with_own_tokenizer(replace(model, theta=Theta(leaves)), adapter)
    result = model.to_dataset()
    properties = dataset.properties | result.properties
    if decoded:
        properties.pop(SCHEME, None)
    return Dataset(properties, result.root_theta)


def _refuse_rescaled(model: Model, adapter: Adapter) -> None:
    """Such a base computes the same, but its layers' inputs are not those that the adapter saw."""
    methods = set(str(model.scheme).split("+"))
    has_factors = any(name.endswith(".premul_input") for name in model.theta.flatten())
    if has_factors or methods & {"awq", "smoothquant"}:
        raise InputError(
            f"{adapter.name} cannot be merged into a model whose channels were rescaled, as AWQ "
            "and SmoothQuant do; merge it into the unquantized model, and quantize that"
        )


def _merge_leaves(
    leaves: dict[str, Any], placed: Mapping[str, Placed], slots: Mapping[str, Slot]
) -> list[str]:
    """In place. Returns the names of the tensors that had to be decoded."""
    changes = {name: each.as_ours(name.rpartition(".")[2]) for name, each in placed.items()}
    table = leaves[_EMBEDDING]
    usual = table.dtype if _is_float(table) else torch.float16
    if _HEAD not in leaves:
        _share_or_untie(leaves, changes)
    decoded = []
    for name, each in changes.items():
        label = placed[name].label if name in placed else name
        if name not in leaves:  # only `lora_bias` can give a layer a bias
            if any(change.base or change.copy for change in each):
                raise InputError(f"{label} is not part of this model")
            leaves[name] = PrimitiveTensor(torch.zeros(slots[name].shape or (), dtype=usual))
        base = leaves[name]
        if not _is_float(base):
            decoded.append(name)
            leaves.pop(name.removesuffix("weight") + "q_input", None)
        dtype = base.dtype if _is_float(base) else usual
        if name in placed and placed[name].is_per_expert:
            leaves[name] = merged_stack(base, each, dtype, label)
        else:
            leaves[name] = merged(base, each[0], dtype, label)
    return decoded


def _is_float(tensor: InferenceTensor) -> bool:
    return isinstance(tensor, PrimitiveTensor) and tensor.dtype.itemsize > 1


def _share_or_untie(leaves: dict[str, Any], changes: dict[str, list[Change]]) -> None:
    """A tied head stays so only if the adapter treats it as it does the embedding."""
    table, head = (changes.pop(name, [Change()])[0] for name in (_EMBEDDING, _HEAD))
    table, head = table.sharing_with(head), head.sharing_with(table)
    if not table.is_like(head):
        notice("the adapter changes the embedding and the head differently, so they are untied")
        leaves[_HEAD] = leaves[_EMBEDDING]
        changes |= {_HEAD: [head]} if head != Change() else {}
    changes |= {_EMBEDDING: [table]} if table != Change() else {}


def _with_vocabulary(model: Model, size: int) -> Model:
    if size == model.decoder.vocabulary_size:
        return model
    notice(f"the adapter resizes the vocabulary from {model.decoder.vocabulary_size} to {size}")
    config = dict(model.source_config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"vocab_size": size}
    elif config:
        config["vocab_size"] = size
    return replace(
        model, decoder=replace(model.decoder, vocabulary_size=size), source_config=config
    )


def _with_own_tokenizer(model: Model, adapter: Adapter) -> Model:
    """Training often adds tokens, a chat template, or another end of turn."""
    if (path := adapter.folder / GENERATION_FILE).exists():
        ends, settings = read_generation(path)
        model = replace(model, end_tokens=ends or model.end_tokens, generation_config=settings)
    tokenizer = tokenizer_files.read_tokenizer(adapter.folder)
    if tokenizer is None:
        if found := [name for name in tokenizer_files.FILES if (adapter.folder / name).exists()]:
            notice(f"{found[0]} of {adapter.name} is not used, since it comes without a vocabulary")
        return model
    if tokenizer == model.tokenizer:
        return model
    notice(f"the tokenizer is that of {adapter.name}")
    end = tokenizer.encode(tokenizer.special_tokens.get("eos_token", ""), special_tokens=False)
    end_tokens = dict.fromkeys((*model.end_tokens, *(end if len(end) == 1 else ())))
    return replace(model, tokenizer=tokenizer, end_tokens=tuple(end_tokens))
