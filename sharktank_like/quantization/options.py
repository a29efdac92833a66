"""What to quantize, and how. The commands read this without importing torch."""

from dataclasses import dataclass

from sharktank_like.support.errors import InputError

SCHEMES = {
    "fp8": "e4m3fn weights scaled per output channel, activations per token",
    "fp8-tensor": "e4m3fn weights and activations, both scaled per tensor",
    "fp8-weight": "e4m3fn weights scaled per output channel, float activations",
    "none": "keep everything as it is stored",
}


@dataclass(frozen=True)
class QuantizeOptions:
    scheme: str | None = None
    """None means fp8, or `none` for a source that is already quantized."""
    exclude: tuple[str, ...] = ()
    quantize_head: bool = False

    def __post_init__(self) -> None:
        if self.scheme is not None and self.scheme not in SCHEMES:
            raise InputError(f"unknown scheme {self.scheme!r}; choose from {', '.join(SCHEMES)}")
        patterns = (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)
        object.__setattr__(self, "exclude", patterns)
        if self.scheme == "none" and (self.exclude or self.quantize_head):
            raise InputError(
                "--exclude and --quantize-head need a --scheme: with 'none', which is the default "
                "for export and for a quantized source, nothing is quantized"
            )
