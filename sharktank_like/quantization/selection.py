"""Which linear nodes a scheme applies to."""

from fnmatch import fnmatchcase

from sharktank_like.models.decoder import Decoder
from sharktank_like.models.nodes import LinearNode
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.support.errors import InputError


def select_nodes(decoder: Decoder, options: QuantizeOptions) -> list[str]:
    nodes = decoder.nodes()
    chosen = [name for name, node in nodes.items() if isinstance(node, LinearNode)]
    if not options.quantize_head:
        chosen.remove("output")
    for pattern in options.exclude:
        matched = {name for name in nodes if matches(pattern, f"{name}.weight")}
        if not matched:
            example = chosen[0] if chosen else "output"
            raise InputError(f"--exclude {pattern!r} matches no layer; names look like {example}")
        chosen = [name for name in chosen if name not in matched]
    return chosen


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` covers a run of whole parts of `name`: `blk.1` is not in `blk.11`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
