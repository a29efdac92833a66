"""The way in for torch code: `torch.export` gives a graph, which is replayed on our tracer.

Our ops are custom ops in that graph, and get their kernels. The torch ops between them form
regions, which iree-turbine lowers.
"""

import importlib

from sharktank_like.support.reporting import keeping_root_logger

with keeping_root_logger():
    importlib.import_module("iree.compiler.api")
