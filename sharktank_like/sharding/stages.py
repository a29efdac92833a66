"""Pipeline parallelism: every stage gets a range of blocks."""

from sharktank_like.models.decoder import Model
from sharktank_like.sharding.cuts import balanced_cuts
from sharktank_like.support.errors import InputError
from sharktank_like.types.theta import Theta


def split_blocks(model: Model, count: int) -> list[range]:
    """Balanced by bytes. The first stage also holds the embedding, and the last the head."""
    theta, block_count = model.theta, len(model.decoder.blocks)
    if count > block_count:
        raise InputError(
            f"--pipeline-parallelism-size {count} is more than the {block_count} blocks"
        )
    sizes = [_nbytes(theta("blk", index)) for index in range(block_count)]
    sizes[0] += sum(
        _nbytes(theta(node)) for node in ("token_embd", "position_embd") if node in theta
    )
    sizes[-1] += _nbytes(theta("output" if "output.weight" in theta else "token_embd"))
    return balanced_cuts(sizes, count)


def _nbytes(theta: Theta) -> int:
    return sum(leaf.nbytes for leaf in theta.flatten().values())
