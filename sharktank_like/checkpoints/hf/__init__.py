"""Hugging Face folders, on disk and on the hub."""
