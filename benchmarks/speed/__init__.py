"""Our tokens/s against llama.cpp's and `transformers`', and against this machine's limits."""
