"""The schemes, as data. The commands read this without importing torch."""

from dataclasses import dataclass
from typing import Literal

FP8, INT8, INT4 = "float8_e4m3fn", "int8", "int4"
MXFP4, NVFP4 = "mxfp4", "nvfp4"


@dataclass(frozen=True)
class Scheme:
    description: str
    codes: str
    """The type of the weights' codes, and of the inputs' if they are rounded."""
    weights_per_channel: bool = True
    inputs: Literal["token", "tensor", "static", "block"] | None = None
    """What the inputs' scale is taken from. None leaves them float."""
    balancing: Literal["smoothquant", "awq"] | None = None
    """How range is moved between a layer's input and its weight, before either is rounded."""
    compensates: bool = False
    """Whether columns that are still to be rounded make up for the errors so far (GPTQ)."""
    group_size: int | None = None
    symmetric: bool = False
    block_size: int | None = None
    """For fp8: weights have a scale per square of this size, and inputs per this many channels."""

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
    "fp8-block": Scheme(
        "e4m3fn weights scaled per block of 128x128, activations per token and 128 channels",
        FP8,
        inputs="block",
        block_size=128,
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
    "mxfp4": Scheme("4-bit float weights with a power of two per 32, float activations", MXFP4),
    "mxfp4-w4a4": Scheme("mxfp4 weights and activations", MXFP4, inputs="block"),
    "nvfp4": Scheme("4-bit float weights with an fp8 scale per 16, float activations", NVFP4),
    "nvfp4-w4a4": Scheme(
        "nvfp4 weights and activations, with a calibrated global scale", NVFP4, inputs="static"
    ),
}
SCHEME_NAMES = (*SCHEMES, "none")
CACHE_CODES = {"fp8": FP8, "int8": INT8}
