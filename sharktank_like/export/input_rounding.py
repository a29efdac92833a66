"""Lets weights take products in their own type, by rounding their inputs as llama.cpp does.

This changes the mathematics a little, so the manifest lists the nodes, and validation gives its
reference the same quantizers.
"""

from collections.abc import Iterable, Sequence

import torch

from sharktank_like.models.decoder import Model
from sharktank_like.ops.kernels.cpu.integers import has_integer_product
from sharktank_like.ops.kernels.cpu.pairs import has_pair_instruction
from sharktank_like.ops.registry import Target
from sharktank_like.sharding.ranks import Rank
from sharktank_like.types.quantizers import BFloat16Quantizer, BlockQuantizer
from sharktank_like.types.tensors import InferenceTensor, Leaf, PrimitiveTensor
from sharktank_like.types.theta import Theta


def choose_nodes(model: Model, ranks: Sequence[Rank], target: Target) -> tuple[str, ...]:
    """Those with no quantizer of their own, and no run that a cut between ranks divides."""
    chosen = []
    for name, node in model.decoder.nodes().items():
        if "q_input" not in node.slots() or f"{name}.q_input" in model.theta:
            continue
        whole = _weight(model.theta, name)
        widths = [_weight(rank.theta, name).shape[-1] for rank in ranks[:-1]]
        runs_are_whole = all(w == whole.shape[-1] or w % BlockQuantizer.LENGTH == 0 for w in widths)
        if runs_are_whole and has_integer_product(target, whole):
            chosen.append(name)
    return tuple(chosen)


def choose_bfloat16_nodes(model: Model, target: Target) -> tuple[str, ...]:
    """Not the head, which takes one row of a prompt, and so would gain nothing."""
    return tuple(
        name
        for name, node in model.decoder.nodes().items()
        if has_pair_instruction(target) and name != "output" and "q_input" in node.slots()
        if f"{name}.q_input" not in model.theta and _is_bfloat16(_weight(model.theta, name))
    )


def with_rounded_inputs(theta: Theta, to_int8: Iterable[str], to_bfloat16: Iterable[str]) -> Theta:
    added: dict[str, Leaf] = {f"{node}.q_input": BlockQuantizer() for node in to_int8}
    added |= {f"{node}.q_input": BFloat16Quantizer() for node in to_bfloat16}
    return Theta(added | theta.flatten())


def _is_bfloat16(weight: InferenceTensor) -> bool:
    """Most f16 files were converted from bfloat16, and have its values still."""
    if not isinstance(weight, PrimitiveTensor) or weight.dtype != torch.float16:
        return isinstance(weight, PrimitiveTensor) and weight.dtype == torch.bfloat16
    return all(slab.bfloat16().float().equal(slab.float()) for _, slab in weight.slabs())


def _weight(theta: Theta, node: str) -> InferenceTensor:
    return theta.optional_tensor(node, "weight") or theta.tensor("token_embd.weight")
