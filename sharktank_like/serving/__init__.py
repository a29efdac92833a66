"""The OpenAI API over HTTP. Like the rest of a running bundle, it needs no torch."""
