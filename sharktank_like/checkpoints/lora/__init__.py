"""Reads the LoRA adapters that PEFT saves, and merges them into a model."""
