"""Where to cut."""

import bisect
import itertools
import math
from collections.abc import Collection, Sequence


def even_cuts(size: int, parts: int, blocks: Collection[int] = ()) -> list[range]:
    """As even as they can be without dividing a block. Failing that, the largest blocks give."""
    units = (math.lcm(*blocks), *sorted(blocks, reverse=True), 1)
    unit = next(unit for unit in units if math.ceil(size / unit) >= parts)
    each, extra = divmod(math.ceil(size / unit), parts)
    ends = [min(size, (each * part + min(part, extra)) * unit) for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def head_cuts(head_count: int, kv_head_count: int, parts: int) -> list[tuple[range, range]]:
    """Each rank's query heads and KV heads.

    A rank gets whole KV heads with all their queries, or, when there are more ranks than KV heads,
    a copy of one with some of its queries. Either way its attention is an ordinary one.
    """
    group = head_count // kv_head_count
    if parts <= kv_head_count:
        return [(scaled(kv, group), kv) for kv in even_cuts(kv_head_count, parts)]
    return [
        (range(kv * group + heads.start, kv * group + heads.stop), range(kv, kv + 1))
        for kv, ranks in enumerate(even_cuts(parts, kv_head_count))
        for heads in even_cuts(group, len(ranks))
    ]


def balanced_cuts(weights: Sequence[int], parts: int) -> list[range]:
    """Ranges, none of them empty, such that the heaviest is as light as it can be."""

    def fill_up_to(limit: int) -> list[range]:
        starts, load = [0], 0
        for index, weight in enumerate(weights):
            one_each_from_here = len(weights) - index <= parts - len(starts)
            if index and (load + weight > limit or one_each_from_here):
                starts.append(index)
                load = 0
            load += weight
        return list(itertools.starmap(range, itertools.pairwise([*starts, len(weights)])))

    limits = range(max(weights), sum(weights) + 1)
    least = bisect.bisect_left(limits, True, key=lambda limit: len(fill_up_to(limit)) <= parts)
    return fill_up_to(limits[least])


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
