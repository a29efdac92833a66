"""From torch code to a graph in which every op has a kernel or a lowering."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from sharktank_like.export.graphs.adopting import Condition, adopt
from sharktank_like.export.graphs.decompositions import decompositions_for, torchs_decomposition
from sharktank_like.export.graphs.lowering import unsupported_in
from sharktank_like.export.graphs.matching import match_ops
from sharktank_like.export.graphs.recording import Recorder
from sharktank_like.export.graphs.refusals import failed_export, recording_places
from sharktank_like.export.graphs.regions import Region, schedule
from sharktank_like.export.graphs.simplifying import simplify
from sharktank_like.ops.emit.tracing import KernelUse
from sharktank_like.support.errors import InputError


@dataclass(frozen=True)
class Captured:
    graph: Graph
    conditions: Sequence[Condition]
    """What the inputs' sizes must meet, beyond their ranges."""
    lowered: Sequence[KernelUse]
    program: ExportedProgram


def capture(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    dynamic_shapes: Any,
    recorder: Recorder,
) -> Captured:
    with _exporting(recorder):
        exported = torch.export.export(
            module,
            args,
            dict(kwargs),
            dynamic_shapes=dynamic_shapes,
            strict=False,
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    table = decompositions_for(recorder.target)
    while True:  # an op is decomposed only once turbine has failed on it
        with _exporting(recorder):
            program = exported.run_decompositions(table)
        graph, conditions = adopt(program, recorder)
        simplify(graph)
        match_ops(graph, recorder.target, recorder.constants)
        regions = (step for step in schedule(graph) if isinstance(step, Region))
        unknown = {node.target for region in regions for node in unsupported_in(region)}
        further = {op: how for op in unknown - table.keys() if (how := torchs_decomposition(op))}
        if not further:
            return Captured(graph, conditions, recorder.lowered, exported)
        table |= further


@contextlib.contextmanager
def _exporting(recorder: Recorder) -> Iterator[None]:
    """When it fails, torch prints and logs the whole graph."""
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.filterwarnings("ignore", ".*(LeafSpec|_flat_weights)")
            with torch.no_grad(), recorder.active(), recording_places():
                yield
    except InputError:
        raise
    except Exception as error:
        raise failed_export(error) from error
    finally:
        logging.disable(earlier)
