"""The records in a bundle's `manifest.json`, `probes.json` and `config.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sharktank_like.bundle.export_options import ExportOptions
from sharktank_like.bundle.pools import CACHE, Pool
from sharktank_like.bundle.quantize_options import QuantizeOptions
from sharktank_like.bundle.structure import labels_in
from sharktank_like.support.irpa import TensorType
from sharktank_like.support.records import added

FORMAT_VERSION = 1
MODULE_NAME = "module"
FORWARD = "forward"
"""The entry of a torch module."""
TOKENS_PER_CALL = 512
"""The most that the runtime puts in a row of one call, which bounds scratch memory."""
ANY = "?"
"""In the shape of a result: a size that follows from those of the arguments."""
ADDEND = -1
"""As a tap's position: the whole is the sum of the ranks' pieces."""
ABI_TYPE_NAMES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e4m3fnuz": "f8E4M3FNUZ",
    "float8_e5m2": "f8E5M2",
    "int8": "i8",
    "uint8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "bool": "i1",
}
"""What IREE calls the types of ports."""


@dataclass(frozen=True)
class Port:
    """An argument or a result. A letter in its shape is a size that each call chooses."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]


@dataclass(frozen=True)
class Extent:
    start: int
    count: int

    @classmethod
    def of(cls, span: range) -> "Extent":
        return cls(span.start, len(span))

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.count)


@dataclass(frozen=True)
class TapPiece:
    """One rank's part of an intermediate result: some columns of one of a probe's results."""

    result: int
    columns: Extent
    """None of them stands for all, where their number is not fixed."""
    position: int
    """Where these columns belong in the whole."""


@dataclass(frozen=True)
class CachePiece:
    """What one device's cache holds."""

    name: str
    blocks: Extent
    kv_heads: Extent
    pool: Pool = added(CACHE)
    owners: tuple[int, ...] | None = added(None)
    """The blocks that have a place in its pages, if not all do."""

    @property
    def layers(self) -> Sequence[int]:
        return self.owners or self.blocks.span


@dataclass(frozen=True)
class DeviceCache:
    piece: CachePiece
    page_elements: int


@dataclass(frozen=True)
class Probe:
    """An entry's twin, which runs the same kernels and returns the caches and every tap as well."""

    signature: Signature
    taps: dict[str, tuple[TapPiece, ...]]
    continued_by: str | None = None
    """A large model's comes in parts. Each takes the last one's first result as its first
    argument, and updates the caches in place. Only the final one returns them."""


@dataclass(frozen=True)
class Device:
    scope: str
    archive: str
    cache: CachePiece
    page_elements: int
    seal: str
    """Also stored in the archive, which ties that to this bundle and device."""
    parameters: dict[str, TensorType]
    scratch_bytes: int | None = None
    """An estimate, for the largest call that the runtime makes."""
    more_caches: tuple[DeviceCache, ...] = added(())

    @property
    def caches(self) -> list[DeviceCache]:
        """One for each pool."""
        return [DeviceCache(self.cache, self.page_elements), *self.more_caches]


@dataclass(frozen=True)
class Stage:
    """One module. Without pipelining, a bundle has a single stage."""

    mlir: str
    vmfb: str
    entries: dict[str, Signature]
    devices: tuple[Device, ...]

    @property
    def caches(self) -> list[tuple[int, DeviceCache]]:
        """With their ranks, in the order of an entry's last arguments."""
        return [(rank, own) for rank, device in enumerate(self.devices) for own in device.caches]


@dataclass(frozen=True)
class KernelChoice:
    op: str
    kernel: str
    entries: tuple[str, ...]
    weights: tuple[str, ...]
    drawback: str | None


@dataclass(frozen=True)
class Origin:
    """The dataset that a bundle was made from is `source`, quantized with `quantization`."""

    source: str | None
    """A hub name or an absolute path. None if the dataset is in the bundle."""
    fingerprint: str | None
    """Of `source` with `lora` merged, before quantization. None if only its shapes were read."""
    quantization: QuantizeOptions
    lora: tuple[str, ...] = ()
    """Adapters, named as `source` is. A dataset in the bundle has them merged already."""

    @property
    def has_weights(self) -> bool:
        return self.fingerprint is not None


@dataclass(frozen=True)
class MachineCode:
    """What one GPU kernel turned into."""

    matrix_instructions: tuple[str, ...]
    spilled_bytes: int | None
    """Per thread. None where that could not be found out."""
    asynchronous_loads: bool | None = None
    """Whether it copies into shared memory in the background. None if that was not read."""


@dataclass(frozen=True)
class Compilation:
    iree_version: str
    flags: tuple[str, ...]
    architecture: str | None = None
    features: tuple[str, ...] = ()
    """With `architecture`, what a CPU needs to run the code."""
    machine_code: dict[str, MachineCode] = field(default_factory=dict)
    """By kernel, for a GPU."""
    digests: dict[str, str] = field(default_factory=dict)
    """Each module's SHA-256. Damaged machine code would crash the process."""


@dataclass(frozen=True)
class FreeSize:
    """An argument's size: `factor * root + offset`, for a root that each call chooses."""

    root: str
    factor: int
    offset: int
    least: int
    most: int | None


@dataclass(frozen=True)
class Interface:
    """How a torch module is called. Its one entry takes and gives the tensors in a flat list."""

    parameters: tuple[str, ...]
    """The names of those that may be given by position."""
    positional: int
    """How many of them the example gave so."""
    arguments: dict[str, Any]
    """The structure of each, by name; see `structure`."""
    result: Any
    sizes: dict[str, FreeSize]
    """By their names in the entry's ports."""
    index_limits: dict[str, int]
    """For the ports that index a table, how many rows that has."""
    source: str | None = None
    """The Hugging Face model that it is, or is a `submodule` of."""
    submodule: str | None = None
    tensor_parallel_plan: dict[str, str] = field(default_factory=dict)

    @property
    def argument_labels(self) -> list[str]:
        """What the caller calls each of the entry's arguments."""
        parts = (labels_in(each, name) for name, each in self.arguments.items())
        return [label for _, label in sorted(item for part in parts for item in part.items())]


@dataclass(frozen=True)
class Manifest:
    """In a torch module's bundle, what concerns tokens and the cache is 0 or empty."""

    format_version: int
    origin: Origin
    options: ExportOptions
    """As they were given."""
    target: str
    target_flags: tuple[str, ...]
    compilation: Compilation | None
    vocabulary_size: int
    max_seq_len: int
    end_tokens: tuple[int, ...]
    activation_dtype: str
    kv_cache_dtype: str
    rounded_inputs: tuple[str, ...]
    """The nodes whose inputs the kernels round to int8, beyond what the dataset says."""
    kernels: tuple[KernelChoice, ...]
    stages: tuple[Stage, ...]
    triton_kernels: dict[str, MachineCode] = field(default_factory=dict)
    """These are compiled at export, so their machine code is known from then on."""
    generation_config: dict[str, Any] = field(default_factory=dict)
    model_name: str | None = None
    scheme: str | None = None
    """The one that made the dataset, at export or before. None if that is not known."""
    layer_formats: dict[str, int] = field(default_factory=dict)
    """How many linear layers are stored each way."""
    cpu_features: tuple[str, ...] | None = None
    """Those whose instructions the kernels name. None if export did not record them."""
    interface: Interface | None = None
    """Only of a torch module."""
    reaches: dict[str, int] = field(default_factory=dict)
    """For the pools whose layers all have a window: the most keys that a query sees."""
    bfloat16_inputs: tuple[str, ...] = added(())
    """As `rounded_inputs`, to bfloat16."""

    @property
    def pools(self) -> dict[Pool, int | None]:
        """Each with its reach."""
        pools = (cache.piece.pool for device in self.devices for cache in device.caches)
        return {pool: self.reaches.get(pool) for pool in pools}

    def describe_scheme(self) -> str:
        at_export = self.origin.quantization.scheme
        return self.scheme or (at_export if at_export not in (None, "none") else "as in the source")

    @property
    def gpu_driver(self) -> str | None:
        return gpu_driver_of(self.target)

    @property
    def entries(self) -> list[str]:
        return list(self.stages[0].entries)

    @property
    def devices(self) -> list[Device]:
        return [device for stage in self.stages for device in stage.devices]

    def batch_sizes(self, kind: str) -> tuple[int, ...]:
        """Of the entries named `prefill`, `decode`, `score`, `greedy` or `pick`."""
        names = (name.partition("_bs") for name in self.entries)
        return tuple(int(size) for name, _, size in names if name == kind)


def gpu_driver_of(target: str) -> str | None:
    prefixes = {"gfx": "hip", "sm_": "cuda", "vulkan": "vulkan"}
    return next((driver for start, driver in prefixes.items() if target.startswith(start)), None)


def serving_config(
    manifest: Manifest, block_count: int, kv_head_count: int, head_dim: int
) -> dict[str, Any]:
    """`config.json`, with exactly the keys of sharktank's: shortfin rejects any other."""
    options = manifest.options
    return {
        "module_name": MODULE_NAME,
        "module_abi_version": 1,
        "max_seq_len": manifest.max_seq_len,
        "transformer_block_count": block_count,
        "attn_head_dim": head_dim,
        "prefill_batch_sizes": manifest.batch_sizes("prefill"),
        "decode_batch_sizes": manifest.batch_sizes("decode"),
        "has_prefill_position": True,
        "logits_normalization": "none",
        "top_k": options.top_k,
        "paged_kv_cache": {
            "block_seq_stride": options.block_seq_stride,
            "attention_head_count_kv": kv_head_count,
            "device_block_count": options.device_block_count,
            "kv_cache_dtype": manifest.kv_cache_dtype,
            "paged_kv_block_size_elements_per_device": [d.page_elements for d in manifest.devices],
        },
    }
