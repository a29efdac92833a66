"""What the kernels of every backend share."""
