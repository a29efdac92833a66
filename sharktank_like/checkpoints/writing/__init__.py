"""Writes a model back as a Hugging Face folder."""
