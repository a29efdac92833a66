"""The code that runs on the GPU.

IREE passes a kernel's inputs first, then its outputs, then i32 scalars, so they are declared in
that order. A pointer that is None at export drops out, with the code that uses it. Results that
only validation wants are stored under the scalar `keep`, so that an entry and its probe run one
kernel.

A bundle keeps a copy of this source, so it may name only `triton`, `tl` and other jitted functions.
"""
