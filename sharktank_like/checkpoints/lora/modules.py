"""Merges an adapter into a model of transformers, which is in memory and in f32."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from sharktank_like.checkpoints.lora.adapter import Adapter
from sharktank_like.checkpoints.lora.changes import Change, merged, misfit
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.reporting import notice
from sharktank_like.types.planes import Shape
from sharktank_like.types.tensors import PrimitiveTensor

_TASKS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_CLASSIFIERS = ("classifier", "classifier.out_proj", "classification_head.out_proj", "score")


def class_for(adapters: Sequence[Adapter], kind: Any, config: Any) -> Any:
    """The class that was trained, which may have another head than the base. Sets its labels."""
    import transformers

    for adapter in adapters:
        task = _TASKS.get(str(adapter.options.task_type))
        if task and type(config) in (classes := getattr(transformers, task)):
            found = classes[type(config)]
            kind = found[0] if isinstance(found, tuple | list) else found
        elif named := adapter.options.model_class:
            found = getattr(transformers, named, None)
            kind = found if getattr(found, "config_class", None) is type(config) else kind
        for name in _CLASSIFIERS:
            head = adapter.tensors.get(f"{name}.weight")
            if head and head.shape and head.shape[0] != config.num_labels:
                config.num_labels = head.shape[0]
    return kind


def merge_into_module(model: Any, adapter: Adapter) -> set[str]:
    """In place. Returns the names of the parameters that the adapter holds whole."""
    heading = f"the adapter {adapter.name} does not fit {type(model).__name__}"
    changes = _changes_by_our_names(model, adapter)
    _resize_vocabulary(model, changes)
    state = model.state_dict(keep_vars=True)
    for name, change in changes.items():
        layer = _layer_of(model, name) if name.replace(".bias", ".weight") in state else None
        if name not in state and change.added and isinstance(layer, torch.nn.Linear):
            state[name] = layer.bias = _frozen(torch.zeros(layer.out_features))
    raise_problems(heading, [f"{n} is not part of this model" for n in changes if n not in state])
    sharing = defaultdict(list)
    for name, tensor in state.items():
        sharing[id(tensor)].append(name)
    whole = set()
    for names in sharing.values():
        if changes.keys().isdisjoint(names):
            continue
        done: list[tuple[Change, torch.Tensor]] = []
        for name, change in _shared_out(names, changes).items():
            value = next((value for other, value in done if change.is_like(other)), None)
            if value is None:
                try:
                    value = _merged(_layer_of(model, name), state[name], change, name)
                except InputError as error:
                    raise InputError(f"{heading}: {error}") from None
                done.append((change, value))
            setattr(_layer_of(model, name), name.rpartition(".")[2], value)
            whole |= {name} if change.copy or change.base else set()
    return whole


def _changes_by_our_names(model: Any, adapter: Adapter) -> dict[str, Change]:
    """It may have been trained with a head or without, or by a transformers with other names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)]
    layers, prefix = (
        dict(model.named_modules(remove_duplicate=False)),
        f"{model.base_model_prefix}.",
    )

    def ours(name: str) -> str:
        forms = (name, prefix + name, name.removeprefix(prefix))
        renamed = (rename_source_key(form, renamings, [])[0] for form in forms)
        return next((n for n in (*forms, *renamed) if n.rpartition(".")[0] in layers), name)

    def stacks(module: str) -> dict[str, Shape]:
        layer = layers.get(ours(f"{module}.weight").rpartition(".")[0])
        own = layer.named_parameters(recurse=False) if layer is not None else ()
        return {key: tuple(p.shape) for key, p in own if p.dim() == 3 and key != "weight"}

    return {ours(name): change for name, change in adapter.changes(stacks).items()}


def _resize_vocabulary(model: Any, changes: dict[str, Change]) -> None:
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:  # it takes no text
        return
    if not isinstance(table, torch.nn.Embedding):
        return
    state = model.state_dict(keep_vars=True)
    before = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in [name for name in changes if state.get(name) is table.weight]:
        saved = changes[name].copy or changes[name].base
        if saved and len(saved.shape) == 2 and saved.shape[0] != len(table.weight):
            notice(
                f"the adapter resizes the vocabulary from {len(table.weight)} to {saved.shape[0]}"
            )
            model.resize_token_embeddings(saved.shape[0], mean_resizing=False)
            model.requires_grad_(False)
            _refuse_made_up_rows(model, before, changes)
            return


def _refuse_made_up_rows(model: Any, before: dict[str, Shape], changes: dict[str, Change]) -> None:
    """Resizing draws the new rows at random, so the adapter must hold them all."""
    state = model.state_dict(keep_vars=True)
    shared = {id(state[name]) for name, c in changes.items() if c.base and name in state}
    for name, tensor in state.items():
        is_saved = id(tensor) in shared or (name in changes and changes[name].copy)
        if tensor.dim() == 2 and tensor.shape != before.get(name) and not is_saved:
            raise InputError(f"the adapter resizes the vocabulary, but does not hold {name}")


def _shared_out(names: Iterable[str], changes: dict[str, Change]) -> dict[str, Change]:
    """For the names of one parameter: each gets its own change, and what the others share."""
    result = {name: changes.get(name, Change()) for name in names}
    for other in list(result.values()):
        result = {name: change.sharing_with(other) for name, change in result.items()}
    return result


def _merged(layer: torch.nn.Module, base: torch.Tensor, change: Change, name: str) -> torch.Tensor:
    saved, update = change.copy or change.base, change.low_rank
    if saved and saved.shape != base.shape:
        raise misfit(name, saved.shape, base.shape)
    value = saved.decode_rows(slice(None)).to(base.dtype) if saved else base.detach()
    if update or change.added or change.tokens:
        if update and type(layer).__name__ == "Conv1D":  # which holds its weight as [in, out]
            update = update.transposed()
        flat = (
            value.flatten(1) if update and value.dim() > len(update.shape) else value
        )  # a convolution
        rest = replace(change, base=None, copy=None, low_rank=update)
        value = merged(PrimitiveTensor(flat), rest, base.dtype, name).as_torch().view(base.shape)
    return _frozen(value) if isinstance(base, torch.nn.Parameter) else value


def _layer_of(model: Any, name: str) -> Any:
    return model.get_submodule(name.rpartition(".")[0])


def _frozen(value: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(value, requires_grad=False)
