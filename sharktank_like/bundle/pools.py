"""The kinds of page that hold a sequence's past. Each has a tensor and a table of its own."""

from typing import Literal

Pool = Literal["cache", "window_cache", "state"]

CACHE: Pool = "cache"
WINDOW_CACHE: Pool = "window_cache"
"""For the layers with a window, where others have none. Its old pages can then be given back."""
STATE: Pool = "state"
"""For recurrent layers: one page for a sequence of any length."""

TABLES: dict[Pool, str] = {CACHE: "page_ids", WINDOW_CACHE: "window_page_ids", STATE: "state_ids"}


def dtype_of(pool: Pool, kv_cache_dtype: str) -> str:
    """A state is rewritten for every token, so its rounding errors would add up."""
    return "float32" if pool == STATE else kv_cache_dtype
