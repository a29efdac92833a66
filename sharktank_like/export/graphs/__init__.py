"""The way in for torch code: `torch.export` gives a graph, which is replayed on our tracer.

Our ops are custom ops in that graph, and get their kernels. The torch ops between them form
regions, which iree-turbine lowers.
"""

import importlib
import logging

# IREE's compiler logs to the root logger on import, which would configure the user's logging.
logging.root.addHandler(_placeholder := logging.NullHandler())
importlib.import_module("iree.compiler.api")
logging.root.removeHandler(_placeholder)
