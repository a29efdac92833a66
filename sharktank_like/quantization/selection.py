"""Which scheme each linear node gets."""

from collections.abc import Iterable, Mapping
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
    hint = ", and the head needs --quantize-head"
    names = choose_schemes({node: node for node in linear}, nodes, options, hint)
    return {node: options.scheme_named(name) for node, name in names.items() if name != "none"}


def choose_schemes(
    layers: Mapping[str, str], others: Iterable[str], options: QuantizeOptions, hint: str = ""
) -> dict[str, str]:
    """The name of a scheme for each layer that is not excluded.

    `layers` leads from each name of a layer to the one that it goes by. An exclusion may also
    match `others`, which are never quantized anyway.
    """
    names, known = dict.fromkeys(layers.values(), str(options.scheme)), [*layers, *others]
    example = next((f"names look like {name}" for name in known if name), "it has no named parts")
    for pattern, name in options.overrides:
        matched = _matching(pattern, layers)
        if not matched:
            raise InputError(
                f"--override {pattern!r} matches no layer that can be quantized; {example}{hint}"
            )
        names |= {layers[node]: name for node in matched}
    for pattern in options.exclude:
        if not _matching(pattern, known):
            raise InputError(f"--exclude {pattern!r} matches no layer; {example}")
    excluded = {layer for node, layer in layers.items() if is_excluded(node, options)}
    return {layer: name for layer, name in names.items() if layer not in excluded}


def peers_of(node: str, readers: Iterable[str], plan: Plan) -> list[str]:
    """The other readers of a node's input that have its scheme."""
    return [other for other in readers if other != node and plan.get(other) == plan[node]]


def is_excluded(node: str, options: QuantizeOptions) -> bool:
    return any(_matching(pattern, [node]) for pattern in options.exclude)


def _matching(pattern: str, nodes: Iterable[str]) -> list[str]:
    """A pattern covers whole parts of a name: `blk.1` is not in `blk.11`."""
    return [node for node in nodes if fnmatchcase(f".{node}.weight.", f"*.{pattern}.*")]
