"""Checks and times a model of Llama 3 8B's shape on a card. See `prepare`."""
