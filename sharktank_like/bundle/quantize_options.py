"""What to quantize, and how. The commands read this without importing torch."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace

from sharktank_like.bundle.scheme_catalog import (
    CACHE_CODES,
    INT8,
    Scheme,
    parse_scheme,
    with_best_methods,
)
from sharktank_like.support.arguments import as_path, check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.flags import require_positive
from sharktank_like.support.records import added

PER_CHANNEL = -1
DEFAULT_SAMPLES, DEFAULT_LENGTH = 128, 512
SLOW_SAMPLES, OWN_LENGTH = 32, 256
"""The defaults where samples cost most: where the model writes them, or runs them backwards."""
_MOST_BITS = 32
_NOT_FOR_MODULES = {
    "quantize_head": "every linear layer is quantized, a head too, unless it is excluded",
    "quantize_kv": "a cache is the module's own business, and only linear layers are replaced",
    "calibration": "it is calibrated on example inputs, not on a file",
    "calibration_length": "example inputs are run as they are, so cut them beforehand",
    "target_bits": "layers are weighed by the KL divergence of one of our decoders",
    "tune": "it lowers the KL divergence of one of our decoders",
}


@dataclass(frozen=True)
class QuantizeOptions:
    scheme: str | None = None
    """None means fp8, awq+gptq with `target_bits`, or `none` for a quantized source."""
    exclude: tuple[str, ...] = ()
    quantize_head: bool = False
    override: tuple[str, ...] = ()
    """Each is `PATTERN=SCHEME`, and the last that matches wins. A dict is taken too."""
    group_size: int | None = None
    symmetric: bool = False
    static_activations: bool = False
    quantize_kv: str | None = None
    calibration: str | None = None
    calibration_samples: int | None = None
    calibration_length: int | None = None
    target_bits: float | None = added(None)
    tune: bool = added(False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "exclude", _strings("--exclude", self.exclude))
        object.__setattr__(self, "override", _strings("--override", self.override))
        if self.calibration is not None:
            object.__setattr__(self, "calibration", str(as_path(self.calibration, "calibration")))
        check_fields(self)
        self._check_values()
        if self.scheme is not None:  # otherwise the default is filled in later, and checked then
            self._check_combination()

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """Patterns, each with the name of its scheme."""
        parts = (entry.rpartition("=") for entry in self.override)
        return [(pattern, name) for pattern, _, name in parts]

    @property
    def rounds_layers(self) -> bool:
        return bool(self._in_use())

    @property
    def needs_calibration(self) -> bool:
        is_asked = self.quantize_kv is not None or self.target_bits is not None or self.tune
        needy = (scheme.needs_calibration for scheme in self._in_use())
        return is_asked or self.static_activations or any(needy)

    def scheme_named(self, name: str) -> Scheme:
        """With the flags that concern it."""
        scheme = with_best_methods(parse_scheme(name)) if self.tune else parse_scheme(name)
        if scheme.is_grouped:
            return replace(scheme, group_size=self.group_size, symmetric=self.symmetric)
        if _has_int8_inputs(scheme) and self.static_activations:
            return replace(scheme, inputs="static")
        return scheme

    def _in_use(self) -> list[Scheme]:
        names = (self.scheme, *(name for _, name in self.overrides))
        return [parse_scheme(name) for name in names if name is not None and name != "none"]

    def _check_values(self) -> None:
        for entry, (pattern, _) in zip(self.override, self.overrides, strict=True):
            if not pattern:
                raise InputError(f"--override takes PATTERN=SCHEME, such as blk.0=int8: {entry!r}")
        self._in_use()  # which refuses an unknown name
        if self.target_bits is not None and not 0 < self.target_bits <= _MOST_BITS:
            raise InputError(f"--target-bits is from 0 to {_MOST_BITS}, not {self.target_bits:g}")
        if self.quantize_kv not in (None, *CACHE_CODES):
            raise InputError(f"--quantize-kv is fp8 or int8, not {self.quantize_kv!r}")
        size = self.group_size
        if size is not None and size < 1 and size != PER_CHANNEL:
            raise InputError(f"--group-size is positive, or -1 for per channel, not {size!r}")
        for option in ("calibration_samples", "calibration_length"):
            if getattr(self, option) is not None:
                require_positive(option, getattr(self, option))

    def _check_combination(self) -> None:
        schemes = self._in_use()
        if not self.rounds_layers and (
            self.exclude or self.quantize_head or self.override or self.tune
        ):
            raise InputError(
                "--exclude, --override, --tune and --quantize-head need a --scheme: with 'none', "
                "which is the default for export and for a quantized source, no layer is quantized"
            )
        if self.target_bits is not None and (
            self.scheme == "none" or not parse_scheme(str(self.scheme)).is_grouped
        ):
            raise InputError(
                f"--target-bits chooses among integers, so it cannot go with {self.scheme}; "
                "leave out --scheme, or name the methods, as in gptq"
            )
        if (self.group_size or self.symmetric) and not any(s.is_grouped for s in schemes):
            raise InputError(
                f"--group-size and --symmetric are for integers in groups, not for {self.scheme}"
            )
        if self.static_activations and not any(map(_has_int8_inputs, schemes)):
            raise InputError(
                f"--static-activations is for smoothquant and int8-w8a8, not for {self.scheme}; "
                "static fp8 is the scheme fp8-static"
            )


@dataclass(frozen=True)
class ModuleQuantizeOptions(QuantizeOptions):
    """For a torch module. It is calibrated on example inputs, which are passed beside these."""

    def __post_init__(self) -> None:
        for option, reason in _NOT_FOR_MODULES.items():
            value = getattr(self, option)
            if value is not None and value is not False:
                raise InputError(f"{option} does not apply to a torch module: {reason}")
        super().__post_init__()


@dataclass(frozen=True)
class BitsRecipe:
    """What `--target-bits` chose."""

    bits_per_weight: float
    flags: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"The recipe, at {self.bits_per_weight:.3f} bits a weight:\n  {shlex.join(self.flags)}"
        )


def _has_int8_inputs(scheme: Scheme) -> bool:
    return scheme.codes == INT8 and scheme.inputs is not None


def _strings(flag: str, value: object) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{key}={item}" for key, item in value.items())
    items = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise InputError(f"{flag} takes strings, not {value!r}")
    return items
