"""Each kind of tokenizer file, as a `tokenizer.json`."""
