"""What concerns only a torch module. The commands read this without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.support.arguments import as_text, as_texts, check_fields
from sharktank_like.support.errors import InputError

COLUMNS, ROWS = "colwise", "rowwise"

_STYLES = {COLUMNS: COLUMNS, ROWS: ROWS, "ColwiseParallel": COLUMNS, "RowwiseParallel": ROWS}
_SHARED = ("target", "tensor_parallelism_size", "activation_dtype", "exact", "gpu_kernels")


@dataclass(frozen=True)
class ModuleOptions:
    submodule: str | None = None
    tensor_parallel_plan: dict[str, str] = field(default_factory=dict)
    """By pattern. Torch's own styles are taken too, and so is a list of `PATTERN=STYLE`."""

    def __post_init__(self) -> None:
        check_fields(self)
        plan: Any = self.tensor_parallel_plan or {}
        if not isinstance(plan, Mapping):
            plan = dict(item.rpartition("=")[::2] for item in as_texts(plan, "the plan"))
        styles = {as_text(name, "a name in the plan"): _style(name, s) for name, s in plan.items()}
        object.__setattr__(self, "tensor_parallel_plan", styles)

    def require_fit(self, options: ExportOptions, *, takes_text: bool) -> None:
        for each in fields(options):
            applies = each.name in _SHARED or (each.name == "max_seq_len" and takes_text)
            if not applies and getattr(options, each.name) != each.default:
                flag = "--" + each.name.replace("_", "-")
                raise InputError(f"{flag} is for our own decoders, not for a torch module")
        if bool(self.tensor_parallel_plan) != (options.tensor_parallelism_size > 1):
            raise InputError(
                "to split a torch module, give both a --tensor-parallelism-size above 1 and a "
                f"--tensor-parallel-plan, such as 'layers.*.up={COLUMNS}'"
            )

    def refuse_for_decoder(self) -> None:
        if self != ModuleOptions():
            raise InputError(
                "--submodule and --tensor-parallel-plan are for a Hugging Face model that is not "
                "one of our decoders; those are split by --tensor-parallelism-size alone"
            )


def _style(pattern: str, style: object) -> str:
    name = style if isinstance(style, str) else type(style).__name__
    if not pattern or name not in _STYLES:
        raise InputError(
            f"a tensor-parallel plan gives each pattern {COLUMNS} or {ROWS}, as in "
            f"'layers.*.up={COLUMNS}', not {f'{pattern}={name}'.removeprefix('=')!r}"
        )
    return _STYLES[name]
