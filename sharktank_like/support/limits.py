"""How much a file or an option may ask for. Each is several times what published models need."""

from sharktank_like.support.errors import InputError

MOST_HEADER_BYTES = 100_000_000
"""For a JSON file, and the header or index of a file of tensors."""
MOST_NESTING = 32
MOST_TENSORS = 1_000_000
MOST_METADATA_ITEMS = 4_000_000
MOST_BLOCKS = MOST_EXPERTS = 4096
MOST_HEADS = MOST_HEAD_CHANNELS = 1024
LARGEST_BATCH, LARGEST_PAGE = 4096, 65536
LARGEST_SIZE = 2**24
MOST_STOP_STRINGS, LONGEST_STOP_STRING = 16, 256


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{what} is {count:,}, and the limit is {limit:,}")
