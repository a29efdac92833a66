"""What `torchrun` tells a process about the others."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def process_number() -> int:
    return int(os.environ.get("RANK", 0)) if process_count() > 1 else 0


def first_process_here() -> int:
    """The number of the first process on this host."""
    return process_number() - int(os.environ.get("LOCAL_RANK", 0)) if process_count() > 1 else 0
