"""Which scheme each linear node gets."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.scheme_catalog import Scheme
from sharktank_like.models.decoder import Decoder
from sharktank_like.models.nodes import ExpertsNode, LinearNode
from sharktank_like.support.errors import InputError

Plan = dict[str, Scheme]
"""By node. Those that it leaves out stay as they are."""


def plan_schemes(decoder: Decoder, options: QuantizeOptions) -> Plan:
    nodes = decoder.nodes()
    linear = [name for name, node in nodes.items() if isinstance(node, LinearNode | ExpertsNode)]
    if not options.quantize_head:
        linear.remove("output")
    names = dict.fromkeys(linear, str(options.scheme))
    for pattern, name in options.overrides:
        matched = _matching(pattern, linear)
        if not matched:
            raise InputError(
                f"--override {pattern!r} matches no layer that can be quantized; names look like "
                f"{linear[0]}, and the head needs --quantize-head"
            )
        names |= dict.fromkeys(matched, name)
    for pattern in options.exclude:
        matched = _matching(pattern, nodes)
        if not matched:
            raise InputError(f"--exclude {pattern!r} matches no layer; names look like {linear[0]}")
        names |= dict.fromkeys(matched, "none")
    return {node: options.scheme_named(name) for node, name in names.items() if name != "none"}


def _matching(pattern: str, nodes: Iterable[str]) -> list[str]:
    """A pattern covers whole parts of a name: `blk.1` is not in `blk.11`."""
    return [node for node in nodes if fnmatchcase(f".{node}.weight.", f"*.{pattern}.*")]
