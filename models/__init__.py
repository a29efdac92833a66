"""The decoder, and the families of checkpoints that translate into it."""
