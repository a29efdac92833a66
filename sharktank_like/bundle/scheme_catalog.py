"""A scheme is a format and some methods. The commands read this without importing torch."""

from dataclasses import dataclass, replace
from typing import Literal

from sharktank_like.support.errors import InputError

FP8, INT8, INT4 = "float8_e4m3fn", "int8", "int4"
MXFP4, NVFP4 = "mxfp4", "nvfp4"
GROUPED_BITS = {"int3": 3, INT4: 4, "int5": 5, "int6": 6}
"""The codes that are stored in groups."""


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
    premultiplies: bool = True
    """Whether balancing goes ahead where its factors cost a multiplication at run time."""

    @property
    def is_grouped(self) -> bool:
        return self.codes in GROUPED_BITS

    @property
    def has_methods(self) -> bool:
        return self.balancing is not None or self.compensates

    @property
    def needs_calibration(self) -> bool:
        return self.inputs == "static" or self.has_methods

    @property
    def needs_gram(self) -> bool:
        """Whether calibration must gather XᵀX."""
        return self.compensates or self.balances_by_gram

    @property
    def balances_by_gram(self) -> bool:
        """Rounded inputs have an error that only sample tokens show."""
        return self.balancing is not None and self.inputs is None


FORMATS = {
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
    "int8-w8a8": Scheme("as int8, with int8 activations scaled per token", INT8, inputs="token"),
    **{
        name: Scheme(f"{bits}-bit weights in groups, float activations", name)
        for name, bits in GROUPED_BITS.items()
    },
    "mxfp4": Scheme("4-bit float weights with a power of two per 32, float activations", MXFP4),
    "mxfp4-w4a4": Scheme("mxfp4 weights and activations", MXFP4, inputs="block"),
    "nvfp4": Scheme("4-bit float weights with an fp8 scale per 16, float activations", NVFP4),
    "nvfp4-w4a4": Scheme(
        "nvfp4 weights and activations, with a calibrated global scale", NVFP4, inputs="static"
    ),
}
METHODS = {"smoothquant": "int8-w8a8", "awq": INT4, "gptq": INT4}
"""In the order in which they act, each with the format that it takes if none is named."""
CACHE_CODES = {"fp8": FP8, "int8": INT8}


def split_name(name: str) -> tuple[list[str], str]:
    """The methods and the format of a name such as `awq+gptq+int5`."""
    parts = name.split("+")
    methods, formats = [m for m in METHODS if m in parts], [f for f in FORMATS if f in parts]
    if len(methods) + len(formats) != len(parts):
        raise InputError(
            f"unknown scheme {name!r}; choose from {', '.join(FORMATS)} and none, and join "
            f"methods to it as in gptq+fp8: {', '.join(METHODS)}"
        )
    if len(formats) > 1:
        raise InputError(f"the scheme {name!r} has two formats; --override gives a layer another")
    if {"smoothquant", "awq"} <= set(methods):
        raise InputError(f"the scheme {name!r} has two ways to scale channels; choose one")
    return methods, formats[0] if formats else METHODS[methods[0]]


def parse_scheme(name: str) -> Scheme:
    methods, format_name = split_name(name)
    scheme = replace(FORMATS[format_name], compensates="gptq" in methods)
    if "awq" in methods:
        return replace(scheme, balancing="awq")
    return replace(scheme, balancing="smoothquant") if "smoothquant" in methods else scheme


def with_best_methods(scheme: Scheme) -> Scheme:
    """Those that change neither its format nor its speed. fp8 is as fine at any scale."""
    scheme = replace(scheme, compensates=True)
    if scheme.balancing or scheme.codes == FP8:
        return scheme
    balancing: Literal["smoothquant", "awq"] = "smoothquant" if scheme.inputs else "awq"
    return replace(scheme, balancing=balancing, premultiplies=False)


SCHEMES = FORMATS | {name: parse_scheme(name) for name in (*METHODS, "awq+gptq")}
"""Those with a name of their own."""
SCHEME_NAMES = (*SCHEMES, "none")
