"""Chooses transformers' own class and config for a checkpoint, whose code is never run."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sharktank_like.models.families import FAMILIES
from sharktank_like.models.families.settings import Settings
from sharktank_like.support.errors import InputError
from sharktank_like.support.reporting import notice

# These name code to fetch or run: the checkpoint's, or kernels from the hub.
_CODE_KEYS = (
    "auto_map",
    "custom_pipelines",
    "trust_remote_code",
    "attn_implementation",
    "experts_implementation",
    "fusion_config",
    "kernel_config",
    "use_kernels",
)
# These say where weights lie or what a call returns, which is for us to settle.
_CALL_KEYS = (
    "name_or_path",
    "transformers_weights",
    "use_pretrained_backbone",
    "dtype",
    "torch_dtype",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "torchscript",
)
_NEVER_RUN = "and code from a checkpoint is never run"


def import_transformers(config: Settings) -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        config.refuse(
            "model_type",
            f"it is not one of our decoders, which are {', '.join(FAMILIES)}. Other models need "
            f'transformers ({error}); install it with `pip install ".[transformers]"`',
        )


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars, log and warnings, which are then as they were."""
    theirs = importlib.import_module("transformers.utils.logging")
    level = theirs.get_verbosity()
    theirs.set_verbosity(logging.CRITICAL)
    # Its switch for progress bars would also reset the user's choice for the hub's.
    hook = theirs.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        theirs.set_tqdm_hook(hook)
        theirs.set_verbosity(level)


@contextmanager
def blaming_the_checkpoint(problem: str, remedy: str = "") -> Iterator[None]:
    """On a model that it cannot make sense of, transformers raises nearly anything."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        raise InputError(f"{problem} ({cause})" + (remedy and f"; {remedy}")) from error


def choose_class(config: Settings, name: str) -> tuple[Any, Any]:
    """The model's class, and the config to make it with."""
    transformers, model_type = import_transformers(config), config.get("model_type")
    values = _harmless(config.given, name)
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise InputError(f"{name} needs its own code for {model_type!r}, {_NEVER_RUN}")
        config.refuse(
            "model_type",
            f"transformers {transformers.__version__} does not know it, and our own decoders "
            f"are {', '.join(FAMILIES)}",
        )
    with blaming_the_checkpoint(f"transformers cannot use the config of {name}"):
        made = transformers.CONFIG_MAPPING[model_type].from_dict(values)
        wanted = next(iter(made.architectures or ()), None)
        found = getattr(transformers, wanted, None) if wanted else None
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if not is_model or getattr(found, "config_class", None) is not type(made):
            if wanted and "auto_map" in config:
                raise InputError(f"{name} needs its own code for {wanted}, {_NEVER_RUN}")
            found = _base_class(transformers, made, name)
            if wanted:
                notice(f"transformers has no {wanted} for {model_type}; taking {found.__name__}")
    if "auto_map" in config:
        notice(f"the code that comes with {name} is not run; the model is transformers' own")
    return found, made


def _base_class(transformers: Any, config: Any, name: str) -> Any:
    if type(config) not in transformers.MODEL_MAPPING:
        raise InputError(f"the config of {name} should name a class in `architectures`")
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple | list) else found


def _harmless(value: Any, name: str) -> Any:
    """At every depth, since each part of a model has a config of its own."""
    if isinstance(value, list):
        return [_harmless(item, name) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("__float__") in ("Infinity", "-Infinity", "NaN"):  # which JSON cannot hold
        return float(value["__float__"])
    for key in ("quantization_config", "compression_config"):
        if value.get(key):
            raise InputError(
                f"{name} has a {key}, and quantized checkpoints are read only for our own "
                "decoders; give the unquantized model"
            )
    if "/" in str(value.get("backbone")) and not value.get("backbone_config"):
        raise InputError(
            f"{name} takes its backbone's config from elsewhere, {value['backbone']!r:.80}; "
            "save it again with `save_pretrained`, which writes that config out"
        )
    return {
        key: _harmless(item, name)
        for key, item in value.items()
        if key not in (*_CODE_KEYS, *_CALL_KEYS) and not key.startswith("_")
    }
