"""Loads a Hugging Face model that is not one of our decoders, as a module for `torch.export`.

transformers is never shown the folder. It gets a config without the keys that name code, and
tensors that we have read, so that nothing else in a checkpoint can act.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sharktank_like.checkpoints.hf import hub
from sharktank_like.checkpoints.hf.adapters import notice_adapter, refuse_lora_tensors
from sharktank_like.checkpoints.hf.folder import named_weights, read_config
from sharktank_like.checkpoints.hf.module_classes import (
    blaming_the_checkpoint,
    choose_class,
    import_transformers,
    quietly,
)
from sharktank_like.checkpoints.hf.module_inputs import USE_BUILD_MODULE, example_inputs
from sharktank_like.checkpoints.hf.safetensors_files import read_safetensors
from sharktank_like.checkpoints.lora.adapter import read_adapter
from sharktank_like.checkpoints.lora.bases import split_source
from sharktank_like.checkpoints.lora.modules import class_for, merge_into_module
from sharktank_like.checkpoints.sources import adapted_name, name_of
from sharktank_like.checkpoints.torch.files import read_torch_folder
from sharktank_like.models.families import FAMILIES
from sharktank_like.support.arguments import Lora, as_path, as_text, as_whole
from sharktank_like.support.errors import InputError, raise_problems
from sharktank_like.support.files import PathLike
from sharktank_like.support.reporting import notice
from sharktank_like.support.tokenizer import DEFINITION_FILE, Tokenizer
from sharktank_like.types.tensors import PrimitiveTensor

_MOST_NAMES = 4


@dataclass(frozen=True)
class HubModule:
    """For `torch.export.export(module, (), kwargs, dynamic_shapes=dynamic_shapes)`."""

    module: torch.nn.Module
    name: str
    kwargs: dict[str, Any]
    dynamic_shapes: dict[str, Any]
    vocabulary_size: int
    """0 if it has no text."""


def is_torch_module(source: object) -> bool:
    """What cannot be read is not one, so that `load` gets to say what is wrong with it."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        model_type = read_config(_config_folder(source) / "config.json").get("model_type")
    except (InputError, OSError):
        return False
    return isinstance(model_type, str) and model_type not in FAMILIES


def load_hub_module(
    source: PathLike,
    submodule: str | None = None,
    *,
    max_seq_len: int | None = None,
    lora: Lora = None,
) -> HubModule:
    """In f32 and eval mode. `submodule` is a path such as `encoder` or `model.encoder`."""
    if submodule is not None:
        submodule = as_text(submodule, "submodule")
    if max_seq_len is not None and (max_seq_len := as_whole(max_seq_len, "max_seq_len")) < 2:
        raise InputError(f"--max-seq-len is 2 or more, not {max_seq_len}")
    source, lora = split_source(source, lora)
    folder, name = _config_folder(source), adapted_name(name_of(source), lora)
    settings = read_config(folder / "config.json")
    if not isinstance(settings.get("model_type"), str):
        settings.refuse("model_type", "it should name the kind of model")
    import_transformers(settings)
    with quietly():
        kind, config = choose_class(settings, name)  # refuses before the weights are downloaded
        adapters = [read_adapter(each) for each in lora]
        kind = class_for(adapters, kind, config)
        if hub.is_name(source):
            named = named_weights(folder)
            folder = hub.download_weights(str(source), [named] if named else hub.WEIGHT_FILES)
        model, outcome = _instantiate(kind, config, _read_weights(folder), name)
        supplied = {key for adapter in adapters for key in merge_into_module(model, adapter)}
        module = model if submodule is None else _find_submodule(model, submodule)
        _check_weights(model, module, outcome, name, supplied)
        with blaming_the_checkpoint(f"we have no example that {name} takes", USE_BUILD_MODULE):
            kwargs, shapes = example_inputs(module, getattr(module, "config", config), max_seq_len)
            module(**kwargs)  # here a failure is easier to read than from inside torch.export
    size = getattr(model.config.get_text_config(), "vocab_size", 0)
    return HubModule(module, f"{name} ({submodule})" if submodule else name, kwargs, shapes, size)


def load_hub_tokenizer(source: PathLike, adapters: Sequence[PathLike] = ()) -> Tokenizer | None:
    for adapter in reversed(adapters):
        if tokenizer := Tokenizer.from_folder(read_adapter(adapter).folder):
            return tokenizer
    if hub.is_name(source):
        hub.download_weights(str(source), [DEFINITION_FILE])
    return Tokenizer.from_folder(_config_folder(source))


def _config_folder(source: PathLike) -> Path:
    if hub.is_name(source):
        return hub.download(str(source), weights=False)
    return hub.snapshot_in(as_path(source, "the source"))


def _read_weights(folder: Path) -> dict[str, torch.Tensor]:
    notice_adapter(folder)
    named, has_safetensors = named_weights(folder), any(folder.glob("model*.safetensors*"))
    if not named and not has_safetensors and any(folder.glob("pytorch_model*.bin*")):
        tensors = read_torch_folder(folder)
    else:
        tensors = read_safetensors(folder, named)
    refuse_lora_tensors(tensors, folder)
    return {name: t.as_torch() for name, t in tensors.items() if isinstance(t, PrimitiveTensor)}


def _instantiate(
    kind: Any, config: Any, weights: dict[str, torch.Tensor], name: str
) -> tuple[Any, dict[str, Any]]:
    """With no attention named, transformers takes SDPA where the model has it."""
    with blaming_the_checkpoint(f"transformers cannot load {name} as {kind.__name__}"):
        model, outcome = kind.from_pretrained(
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            use_kernels=False,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,  # its own error only points to its log
            output_loading_info=True,
        )
    for part in model.modules():  # not every forward takes it as a keyword
        if getattr(getattr(part, "config", None), "use_cache", False):
            part.config.use_cache = False
    return model.eval().requires_grad_(False), outcome


def _find_submodule(model: Any, path: str) -> torch.nn.Module:
    if path == "encoder" and model.config.is_encoder_decoder and model.get_encoder() is not model:
        return model.get_encoder()
    try:
        return model.get_submodule(path)
    except AttributeError:
        choices = [
            name
            for name, part in model.named_modules()
            if name and hasattr(part, "main_input_name")
        ]
        if model.config.is_encoder_decoder:
            choices.insert(0, "encoder")
        choices += [name for name, _ in model.named_children()]
        raise InputError(
            f"{type(model).__name__} has no submodule {path!r}; "
            f"choose from {', '.join(dict.fromkeys(choices))}"
        ) from None


def _check_weights(
    model: Any, module: torch.nn.Module, outcome: dict[str, Any], name: str, supplied: set[str]
) -> None:
    """transformers makes up what is missing. Outside `module`, that is harmless.

    So it is for the tensors that an adapter has `supplied`, such as a new head.
    """
    own = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}
    idle = {key for key, t in model.state_dict(keep_vars=True).items() if id(t) not in own}
    idle |= supplied
    problems = [f"{key} is missing" for key in sorted(outcome["missing_keys"]) if key not in idle]
    problems += [
        f"{key} has the shape {list(stored)}, not {list(expected)}"
        for key, stored, expected in sorted(outcome["mismatched_keys"])
        if key not in idle
    ]
    raise_problems(f"the weights of {name} do not fit {type(model).__name__}", problems)
    if unused := sorted(outcome["unexpected_keys"]):
        more = f" and {len(unused) - _MOST_NAMES} more" if len(unused) > _MOST_NAMES else ""
        listed = ", ".join(unused[:_MOST_NAMES]) + more
        notice(f"{type(model).__name__} does not use these weights of {name}: {listed}")
