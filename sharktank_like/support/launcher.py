"""What `torchrun` tells a process about the others."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def process_number() -> int:
    return int(os.environ.get("RANK", 0)) if process_count() > 1 else 0
