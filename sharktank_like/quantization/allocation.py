"""`--target-bits`: spends a budget of bits on the layers where they lower KL divergence most."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sharktank_like.bundle.quantize_options import BitsRecipe, QuantizeOptions
from sharktank_like.bundle.scheme_catalog import INT4, split_name
from sharktank_like.models.decoder import Model
from sharktank_like.quantization.rounding import round_weight
from sharktank_like.quantization.selection import plan_schemes
from sharktank_like.quantization.sensitivity import costs_of
from sharktank_like.support.errors import InputError
from sharktank_like.types.tensors import InferenceTensor

_STEPS = {"int3": 7, INT4: 15, "int5": 31, "int6": 63, "int8": 160}
"""Between a group's least and greatest weight. int8's 254 span a whole row, so fewer are left."""
_FORMATS = list(_STEPS)


def check_target(model: Model, options: QuantizeOptions) -> None:
    """Refuses a target that cannot be met, before any sample is run."""
    allocate(model, options, dict.fromkeys(_free_nodes(model, options), 1.0))


def costs_at_4_bits(
    model: Model, options: QuantizeOptions, samples: Sequence[list[int]]
) -> dict[str, float]:
    """Of the nodes that no override concerns."""
    scheme = options.scheme_named(_named(options, INT4))
    return costs_of(model, dict.fromkeys(_free_nodes(model, options), scheme), samples)


def allocate(
    model: Model, options: QuantizeOptions, costs: Mapping[str, float]
) -> tuple[QuantizeOptions, BitsRecipe]:
    """From the fewest bits, takes the step with the most gain per bit for as long as one fits."""

    def weight_of(node: str) -> InferenceTensor:
        return model.theta.tensor(node, "weight")

    def next_step(node: str) -> tuple[float, str]:
        """The least is the best. A cost falls with the square of the steps between codes."""
        now = levels[node]
        gain = costs[node] * (_STEPS[_FORMATS[now]] ** -2 - _STEPS[_FORMATS[now + 1]] ** -2)
        return -gain / max(1, sizes[node][now + 1] - sizes[node][now]), node

    plan, levels = plan_schemes(model.decoder, options), dict.fromkeys(costs, 0)
    schemes = [options.scheme_named(_named(options, name)) for name in _FORMATS]
    sizes = {n: [8 * round_weight(weight_of(n), s).nbytes for s in schemes] for n in costs}
    spent = sum(
        sizes[node][0] if node in costs else 8 * round_weight(weight_of(node), scheme).nbytes
        for node, scheme in plan.items()
    )
    count = sum(math.prod(weight_of(node).shape) for node in plan)
    budget = (options.target_bits or 0) * count
    if spent > budget:
        raise InputError(
            f"--target-bits {options.target_bits:g} is too few: with scales, these layers take at "
            f"least {math.ceil(100 * spent / count) / 100:.2f}; larger groups save a little"
        )
    heapq.heapify(steps := list(map(next_step, costs)))
    while steps:
        _, node = heapq.heappop(steps)
        if spent + (more := sizes[node][levels[node] + 1] - sizes[node][levels[node]]) <= budget:
            spent, levels[node] = spent + more, levels[node] + 1
            if levels[node] + 1 < len(_FORMATS):
                heapq.heappush(steps, next_step(node))
    return _as_options(options, {n: _FORMATS[level] for n, level in levels.items()}, spent / count)


def _as_options(
    options: QuantizeOptions, formats: Mapping[str, str], bits: float
) -> tuple[QuantizeOptions, BitsRecipe]:
    """The scheme is the commonest format in groups, so that the flags for groups still apply."""
    counts = Counter(formats.values())
    usual = max(_FORMATS[:-1], key=lambda name: counts[name])
    scheme = _named(options, usual)
    own = [f"{node}={_named(options, name)}" for node, name in formats.items() if name != usual]
    overrides = (*own, *options.override)
    flags = ("--scheme", scheme, *(word for entry in overrides for word in ("--override", entry)))
    return replace(options, scheme=scheme, override=overrides, target_bits=None), BitsRecipe(
        bits, flags
    )


def _named(options: QuantizeOptions, format_name: str) -> str:
    return "+".join([*split_name(str(options.scheme))[0], format_name])


def _free_nodes(model: Model, options: QuantizeOptions) -> list[str]:
    fixed = (*options.exclude, *(pattern for pattern, _ in options.overrides))
    nodes = list(plan_schemes(model.decoder, replace(options, override=(), exclude=fixed)))
    if not nodes:
        raise InputError("every layer is excluded or overridden, so --target-bits has no choice")
    return nodes
