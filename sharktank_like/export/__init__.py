"""From a Dataset to a bundle: MLIR, parameters and a compiled module."""
