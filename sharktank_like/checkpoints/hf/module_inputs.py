"""Makes example inputs for a module of transformers, from its signature and its config."""

import inspect
from typing import Any

import torch
from torch.export import Dim

from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

USE_BUILD_MODULE = "load the model yourself, and give it to `stl.build_module` with example inputs"

_BATCH, _TOKENS, _DECODER_TOKENS = 2, 24, 6
_IMAGE_SIZE, _AUDIO_SAMPLES = 224, 16_000
_USUAL_CONTEXT = 512  # for a model with relative positions, whose config has no limit
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "n_positions")
_PLACEHOLDER_KEYS = ("image_token_id", "image_token_index", "audio_token_id", "audio_token_index")
_PARTS = {
    "input_ids": "text_config",
    "pixel_values": "vision_config",
    "input_features": "audio_config",
    "input_values": "audio_config",
}
"""The main inputs that we can make, each with its part of a config that has several."""


def example_inputs(
    module: torch.nn.Module, config: Any, max_seq_len: int | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of a call, and their `dynamic_shapes` for `torch.export`."""
    examples = _Examples(module, config, max_seq_len)
    for name in _main_inputs(module, config):
        part = _part(config, _PARTS[name], "encoder")
        if name == "input_ids":
            examples.add_text(part)
        else:
            examples.add_signal(name, part)
    if getattr(config, "is_encoder_decoder", False) and examples.takes("decoder_input_ids"):
        examples.add_decoder_text(_part(config, "decoder", "text_config"))
    if examples.takes("use_cache"):
        examples.kwargs["use_cache"], examples.shapes["use_cache"] = False, None
    if max_seq_len is not None and not examples.kwargs.keys() & {"input_ids", "decoder_input_ids"}:
        raise InputError(f"--max-seq-len is for text, which {type(module).__name__} does not take")
    return examples.kwargs, examples.shapes


def _main_inputs(module: torch.nn.Module, config: Any) -> list[str]:
    parameters = inspect.signature(module.forward).parameters
    declared = getattr(module, "main_input_name", ())
    declared = [declared] if isinstance(declared, str) else declared
    names = [name for name in declared if name in parameters] or list(parameters)[:1]
    towers = [n for n, part in _PARTS.items() if n in parameters and hasattr(config, part)]
    if not any(hasattr(config, key) for key in _PLACEHOLDER_KEYS):
        names += towers
    elif left_out := [name for name in towers if name not in names]:
        # Such a model needs a text with as many placeholder tokens as its processor would put in.
        notice(f"the example has no {' or '.join(left_out)}; for those, {USE_BUILD_MODULE}")
    names += [
        n for n in _PARTS if n in parameters and parameters[n].default is inspect.Parameter.empty
    ]
    if unknown := [name for name in names if name not in _PARTS]:
        raise _cannot_make(unknown[0], module)
    return list(dict.fromkeys(names))


class _Examples:
    def __init__(self, module: torch.nn.Module, config: Any, max_seq_len: int | None) -> None:
        self.kwargs: dict[str, Any] = {}
        self.shapes: dict[str, Any] = {}
        self._module, self._config, self._max_seq_len = module, config, max_seq_len
        self._random = torch.Generator().manual_seed(0)
        self._batch = Dim("batch", min=1)

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self._module.forward).parameters

    def add_text(self, config: Any) -> None:
        """The last row is padded, so that masking is traced and validated."""
        most = self._longest_text(config)
        length = min(_TOKENS, most)
        tokens, kept = self._tokens("input_ids", config, length), length - max(1, length // 4)
        mask = torch.ones_like(tokens)
        if self.takes("attention_mask"):
            mask[-1, kept:] = 0
        end = _token(config, "eos_token_id")
        if end is not None:  # some models pool there
            tokens[torch.arange(_BATCH), mask.sum(1) - 1] = end
        tokens[mask == 0] = _token(config, "pad_token_id") or 0
        inputs = {"input_ids": tokens, "attention_mask": mask}
        if (getattr(config, "type_vocab_size", None) or 0) > 1:
            inputs["token_type_ids"] = mask * (torch.arange(length) >= length // 2)
        axes = {0: self._batch, 1: Dim("length", min=1, max=most)}
        for name in filter(self.takes, inputs):
            self.kwargs[name], self.shapes[name] = inputs[name], axes

    def add_decoder_text(self, config: Any) -> None:
        name, most = "decoder_input_ids", self._longest_text(config)
        self.kwargs[name] = self._tokens(name, config, min(_DECODER_TOKENS, most))
        self.kwargs[name][:, 0] = _token(config, "decoder_start_token_id") or 0
        self.shapes[name] = {0: self._batch, 1: Dim("decoder_length", min=1, max=most)}

    def add_signal(self, name: str, config: Any) -> None:
        """Images or sound, of one size."""
        shape = _signal_shape(name, config)
        if shape is None:
            raise _cannot_make(name, self._module)
        # A model such as CLIP scores any number of images against any number of texts.
        is_apart = hasattr(self._module, "get_text_features")
        self.kwargs[name] = torch.randn(_BATCH, *shape, generator=self._random)
        self.shapes[name] = {0: Dim(f"{name}_batch", min=1) if is_apart else self._batch}

    def _tokens(self, name: str, config: Any, length: int) -> torch.Tensor:
        size = getattr(config, "vocab_size", None)
        if not size:
            raise _cannot_make(name, self._module)
        special = [
            value
            for each in (config, self._config)
            for key, value in vars(each).items()
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int)
        ]
        ids = torch.arange(size)
        ordinary = ids[~torch.isin(ids, torch.tensor(special, dtype=torch.int64))]
        return ordinary[torch.randint(len(ordinary), (_BATCH, length), generator=self._random)]

    def _longest_text(self, config: Any) -> int:
        limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
        context = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        if context is None:
            return self._max_seq_len or _USUAL_CONTEXT
        for name, table in self._module.named_modules():
            padding = getattr(table, "padding_idx", None)
            if name.endswith("position_embeddings") and padding is not None:
                # As in RoBERTa, positions count on from the padding token's id.
                context = min(context, len(table.get_parameter("weight")) - padding - 1)
        if (self._max_seq_len or 0) > context:
            raise InputError(
                f"--max-seq-len {self._max_seq_len} is past the model's context of {context}"
            )
        return self._max_seq_len or context


def _signal_shape(name: str, config: Any) -> tuple[int, ...] | None:
    if name == "input_values":
        return (_AUDIO_SAMPLES,)
    if name == "pixel_values":
        size = getattr(config, "image_size", None) or _IMAGE_SIZE
        sides = (size, size) if isinstance(size, int) else size
        return (getattr(config, "num_channels", 3), *sides)
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return (config.num_mel_bins, 2 * config.max_source_positions)  # a convolution halves them
    return None


def _part(config: Any, *names: str) -> Any:
    parts = (getattr(config, name, None) for name in names)
    return next((part for part in parts if hasattr(part, "model_type")), config)


def _token(config: Any, key: str) -> int | None:
    token = getattr(config, key, None)
    return token if isinstance(token, int) and 0 <= token < config.vocab_size else None


def _cannot_make(name: str, module: torch.nn.Module) -> InputError:
    return InputError(
        f"we cannot make an example of {name} for {type(module).__name__}; {USE_BUILD_MODULE}"
    )
