"""The embedding lookup. It reads panels, so that a table tied to the head is stored once."""

from typing import Any

import torch

from sharktank_like import ops
from sharktank_like.ops.cpu.dispatch import per_row
from sharktank_like.ops.cpu.panels import PANEL, is_native, panels_of
from sharktank_like.ops.registry import Target
from sharktank_like.ops.tracing import DECODED_AT_EXPORT, Symbol, Trace
from sharktank_like.types.tensors import InferenceTensor


def _is_native(target: Target, table: InferenceTensor, **_: Any) -> bool:
    return is_native(table)


@ops.embedding.kernel("cpu", "decoded_to_f32", priority=-1, drawback=DECODED_AT_EXPORT)
@ops.embedding.kernel("cpu", accepts=_is_native)
def panel_embedding(
    trace: Trace, tokens: Symbol, table: InferenceTensor, dtype: torch.dtype, first_token: int
) -> Symbol:
    panels = panels_of(trace, [table])
    result = trace.new((*tokens.shape, panels.depth), dtype)
    with per_row(trace, "embedding", result) as (code, row):
        wanted = code.read(tokens).load(row) - first_token
        token = wanted.at_least(0).at_most(table.shape[0] - 1)
        codes = code.read(panels.codes, panels.dtype) + token // PANEL * (panels.depth * PANEL)
        scale = 1 if panels.scales is None else code.read(panels.scales).load(token)
        output = code.write(result).row(row)
        for k in code.range(0, panels.depth):
            value = codes.load(k * PANEL + token % PANEL) * scale
            output.store(k, token.equals(wanted).select(value, 0))
    return result
