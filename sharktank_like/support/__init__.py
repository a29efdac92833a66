"""What every other package shares. Nothing here imports torch."""
