"""The options of `adapter_config.json` that bear on the merged weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sharktank_like.models.families.settings import Settings
from sharktank_like.support.files import read_json
from sharktank_like.support.records import from_json

T = TypeVar("T")

_HARMLESS = (
    # The tensors show what these chose.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    "fan_in_fan_out",
    "ensure_weight_tying",
    "modules_to_tie",
    "target_modules_to_tie",
    # These are about training or bookkeeping, or count only with an option that is refused.
    "lora_dropout",
    "inference_mode",
    "merge_weights",
    "runtime_config",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
    "peft_version",
    "base_model_name_or_path",
    "revision",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica")


@dataclass(frozen=True)
class LoraOptions:
    rank: int
    alpha: float
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    use_rslora: bool
    use_dora: bool
    modules_to_save: tuple[str, ...]
    target_parameters: tuple[str, ...]
    token_indices: Mapping[str, tuple[int, ...]]
    """By how a module's name ends."""
    task_type: str | None
    model_class: str | None
    """What was trained. PEFT records it where there is no `task_type`."""

    def rank_of(self, name: str) -> int:
        return _by_pattern(self.rank_pattern, name, self.rank)

    def scale_of(self, name: str) -> float:
        rank, alpha = self.rank_of(name), _by_pattern(self.alpha_pattern, name, self.alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_options(path: Path) -> LoraOptions:
    config = Settings(read_json(path), str(path))

    def typed(key: str, kind: Any, default: object) -> Any:
        return from_json(kind, config.get(key, default), f"{path}: {key}")

    if config.get("peft_type", "LORA") != "LORA":
        config.refuse("peft_type", "only LORA is. Merge it with PEFT's `merge_and_unload()`")
    start = config.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
        config.refuse(
            "init_lora_weights",
            "such an adapter may belong to altered base weights. Save it as a plain LoRA, with "
            "PEFT's `path_initial_model_for_weight_conversion`",
        )
    ranks = config.section("rank_pattern")
    if isinstance(config.get("trainable_token_indices"), list):
        token_indices = {"": typed("trainable_token_indices", tuple[int, ...], ())}
    else:
        token_indices = typed("trainable_token_indices", dict[str, tuple[int, ...]], {})
    options = LoraOptions(
        rank=config.size("r", 8),
        alpha=typed("lora_alpha", float, 8),
        rank_pattern={pattern: ranks.size(pattern) for pattern in ranks.given},
        alpha_pattern=typed("alpha_pattern", dict[str, float], {}),
        use_rslora=config.flag("use_rslora", False),
        use_dora=config.flag("use_dora", False),
        modules_to_save=typed("modules_to_save", tuple[str, ...], ()),
        target_parameters=typed("target_parameters", tuple[str, ...], ()),
        token_indices=token_indices,
        task_type=typed("task_type", str | None, None),
        model_class=typed("auto_mapping", dict[str, str], {}).get("base_model_class"),
    )
    for key, alphas in (
        ("lora_alpha", {"": options.alpha}),
        ("alpha_pattern", options.alpha_pattern),
    ):
        if not all(map(math.isfinite, alphas.values())):
            config.refuse(key, "an alpha should be finite")
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(options, key):
            try:
                _matches(pattern, "")
            except re.error as error:
                config.refuse(key, f"{pattern!r} is not a regular expression ({error})")
    for key in config.unread(*_HARMLESS):
        if config.get(key):  # PEFT writes every option, and those that are off are empty
            config.refuse(key, "it may change what the model computes")
    return options


def _by_pattern(values: Mapping[str, T], name: str, default: T) -> T:
    return next((value for pattern, value in values.items() if _matches(pattern, name)), default)


def _matches(pattern: str, name: str) -> bool:
    """A pattern describes the last parts of a dotted name."""
    return re.search(rf"(?:^|(?<=\.))(?:{pattern})$", name) is not None
