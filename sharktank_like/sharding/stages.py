"""Pipeline parallelism: every stage gets a range of blocks."""

import itertools

from sharktank_like.models.decoder import Model
from sharktank_like.sharding.cuts import balanced_cuts
from sharktank_like.support.errors import InputError


def split_blocks(model: Model, count: int) -> list[range]:
    """Balanced by bytes. The first stage also holds the embedding, and the last the head."""
    theta, block_count = model.theta, len(model.decoder.blocks)
    pages = model.decoder.page_plan()
    # A stage cannot read another's cache, so it begins only where no later block looks back.
    starts = [n for n in pages.span if min(map(pages.owner_of, range(n, block_count))) == n]
    if len(starts) < count <= block_count:
        raise InputError(
            f"--pipeline-parallelism-size {count} is more than {len(starts)}, as blocks that share "
            "keys and values must be in one stage"
        )
    if count > block_count:
        raise InputError(
            f"--pipeline-parallelism-size {count} is more than the {block_count} blocks"
        )
    sizes = [theta("blk", index).nbytes for index in range(block_count)]
    sizes[0] += sum(theta(node).nbytes for node in ("token_embd", "position_embd") if node in theta)
    sizes[-1] += theta("output" if "output.weight" in theta else "token_embd").nbytes
    ends = [*starts, block_count]
    cuts = balanced_cuts([sum(sizes[a:b]) for a, b in itertools.pairwise(ends)], count)
    return [range(ends[cut.start], ends[cut.stop]) for cut in cuts]
