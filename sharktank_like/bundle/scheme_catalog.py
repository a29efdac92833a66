"""The schemes, as data. The commands read this without importing torch."""

from dataclasses import dataclass
from typing import Literal

FP8, INT8, INT4 = "float8_e4m3fn", "int8", "int4"


@dataclass(frozen=True)
class Scheme:
    description: str
    codes: str
    """The type of the weights' codes, and of the inputs' if they are rounded."""
    weights_per_channel: bool = True
    inputs: Literal["token", "tensor", "static"] | None = None
    """What the inputs' scale is taken from. None leaves them float."""
    balancing: Literal["smoothquant", "awq"] | None = None
    """How range is moved between a layer's input and its weight, before either is rounded."""
    compensates: bool = False
    """Whether columns that are still to be rounded make up for the errors so far (GPTQ)."""
    group_size: int | None = None
    symmetric: bool = False

    @property
    def needs_calibration(self) -> bool:
        return self.inputs == "static" or self.balancing is not None or self.compensates

    @property
    def needs_gram(self) -> bool:
        """Whether calibration must gather XᵀX."""
        return self.codes == INT4 and self.needs_calibration


SCHEMES = {
    "fp8": Scheme(
        "e4m3fn weights scaled per output channel, activations per token", FP8, inputs="token"
    ),
    "fp8-tensor": Scheme(
        "e4m3fn weights and activations, both scaled per tensor",
        FP8,
        weights_per_channel=False,
        inputs="tensor",
    ),
    "fp8-static": Scheme(
        "as fp8-tensor, with calibrated activation scales",
        FP8,
        weights_per_channel=False,
        inputs="static",
    ),
    "fp8-weight": Scheme("e4m3fn weights scaled per output channel, float activations", FP8),
    "int8": Scheme("int8 weights scaled per output channel, float activations", INT8),
    "smoothquant": Scheme(
        "int8 weights and activations, after calibrated smoothing",
        INT8,
        inputs="token",
        balancing="smoothquant",
    ),
    "int4": Scheme("4-bit weights in groups, float activations", INT4),
    "awq": Scheme("int4 with calibrated scaling and clipping", INT4, balancing="awq"),
    "gptq": Scheme("int4 with calibrated error compensation", INT4, compensates=True),
    "awq+gptq": Scheme("awq, then gptq", INT4, balancing="awq", compensates=True),
}
SCHEME_NAMES = (*SCHEMES, "none")
CACHE_CODES = {"fp8": FP8, "int8": INT8}
