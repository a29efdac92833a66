"""Tensors, layouts, quantizers, and the tree and file that hold them."""
