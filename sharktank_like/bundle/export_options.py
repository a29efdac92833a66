"""What to export. The commands read this without importing torch."""

from collections.abc import Iterable
from dataclasses import dataclass

from sharktank_like.support.arguments import check_fields
from sharktank_like.support.errors import InputError
from sharktank_like.support.flags import float_type_name, require_positive, type_name
from sharktank_like.support.limits import LARGEST_BATCH, LARGEST_PAGE, require_at_most

_COUNTS = (
    "tensor_parallelism_size",
    "pipeline_parallelism_size",
    "max_seq_len",
    "block_seq_stride",
    "device_block_count",
    "top_k",
)


@dataclass(frozen=True)
class ExportOptions:
    target: str = "cpu"
    tensor_parallelism_size: int = 1
    pipeline_parallelism_size: int = 1
    max_seq_len: int | None = None
    bs_prefill: tuple[int, ...] = (1,)
    bs_decode: tuple[int, ...] = (1,)
    block_seq_stride: int = 32
    device_block_count: int = 512
    activation_dtype: str | None = None
    kv_cache_dtype: str | None = None
    top_k: int | None = None
    exact: bool = False
    skip_prefill: bool = False
    skip_decode: bool = False
    gpu_kernels: str | None = None
    window_cache: bool = False
    expert_parallel: bool = False

    def __post_init__(self) -> None:
        for name in ("bs_prefill", "bs_decode"):
            given = getattr(self, name)
            sizes = list(given) if isinstance(given, Iterable) else [given]
            for size in sizes or [None]:
                require_positive(name, size)
            require_at_most(max(sizes), LARGEST_BATCH, "a batch size")
            object.__setattr__(self, name, tuple(sorted(set(sizes))))
        if self.activation_dtype is not None:
            name = float_type_name("activation_dtype", self.activation_dtype)
            object.__setattr__(self, "activation_dtype", name)
        if self.kv_cache_dtype is not None:
            object.__setattr__(self, "kv_cache_dtype", type_name(self.kv_cache_dtype))
        check_fields(self)
        for name in _COUNTS:
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        require_at_most(self.block_seq_stride, LARGEST_PAGE, "--block-seq-stride")
        if self.skip_prefill and self.skip_decode:
            raise InputError("--skip-prefill and --skip-decode together leave nothing to export")
