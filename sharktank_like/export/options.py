"""What to export. The commands read this without importing torch."""

from dataclasses import dataclass, fields
from typing import Any

from sharktank_like.support.errors import InputError

FLOAT_TYPES = ("float32", "float16", "bfloat16")
_SHORT_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class ExportOptions:
    target: str = "cpu"
    max_seq_len: int | None = None
    bs_prefill: tuple[int, ...] = (1,)
    bs_decode: tuple[int, ...] = (1,)
    block_seq_stride: int = 32
    device_block_count: int = 512
    activation_dtype: str = "float32"
    kv_cache_dtype: str = "float16"
    top_k: int | None = None
    skip_prefill: bool = False
    skip_decode: bool = False

    def __post_init__(self) -> None:
        for name in ("bs_prefill", "bs_decode"):
            given = getattr(self, name)
            sizes = [given] if isinstance(given, int) else list(given)
            for size in sizes or [None]:
                _require_positive(name, size)
            object.__setattr__(self, name, tuple(sorted(set(sizes))))
        for name in ("activation_dtype", "kv_cache_dtype"):
            object.__setattr__(self, name, float_type_name(name, getattr(self, name)))
        for name in ("max_seq_len", "block_seq_stride", "device_block_count", "top_k"):
            if getattr(self, name) is not None:
                _require_positive(name, getattr(self, name))
        if self.skip_prefill and self.skip_decode:
            raise InputError("--skip-prefill and --skip-decode together leave nothing to export")


def float_type_name(option: str, dtype: object) -> str:
    """Accepts a torch dtype, its name, or a short name such as `f16`."""
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in FLOAT_TYPES:
        raise InputError(
            f"{_flag(option)} is one of {', '.join(FLOAT_TYPES)}, not {name}; "
            "what is quantized is decided by the dataset"
        )
    return name


def as_flags(options: Any) -> list[str]:
    """The command line for the fields of an options record that are not at their defaults."""
    flags = []
    for field in fields(options):
        flag, value = _flag(field.name), getattr(options, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool):
            flags.append(flag if value else flag.replace("--", "--no-"))
        elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):
            flags += [f"{flag}={item}" for item in value]
        else:
            flags.append(
                f"{flag}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            )
    return flags


def _require_positive(option: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"{_flag(option)} takes positive whole numbers, not {value!r}")


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")
