"""Layers and inputs that the kernels of every backend are tested on."""

import re

import torch

from sharktank_like import ops
from sharktank_like.models.scope import Scope


def every_code(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    return codes[codes.float().isfinite()]


def quantize(x, theta, step):
    return ops.quantize(x, theta.tensor("q"))


def linear(x, theta, step):
    return Scope(theta, step).linear(x, "a")[0]


def named(kernels, pattern):
    found = [code for name, code in kernels.items() if re.match(pattern, name)]
    assert found, pattern
    return found


def instructions_of(kernels, pattern):
    return [" ".join(code.matrix_instructions) for code in named(kernels, pattern)]
