"""From a Dataset to a quantized Dataset."""
