"""Readers that turn a checkpoint into a Dataset, and settle its quirks on the way."""
