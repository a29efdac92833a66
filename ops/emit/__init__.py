"""Tracing, and the builder that kernels write MLIR with."""
