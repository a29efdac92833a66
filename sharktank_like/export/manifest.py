"""The records in a bundle's `manifest.json`, `probes.json` and `config.json`."""

from dataclasses import dataclass
from typing import Any

from sharktank_like.export.options import ExportOptions
from sharktank_like.quantization.options import QuantizeOptions
from sharktank_like.support.irpa import TensorType

FORMAT_VERSION = 1
MODULE_NAME = "module"
SCOPE = "model"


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
class TapPlace:
    """Where an intermediate result is: in some columns of one of a probe's results."""

    result: int
    start: int
    width: int


@dataclass(frozen=True)
class Probe:
    """An entry's twin, which runs the same kernels and returns the cache and every tap as well."""

    signature: Signature
    taps: dict[str, TapPlace]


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
    fingerprint: str
    """Of `source`, before quantization."""
    quantization: QuantizeOptions


@dataclass(frozen=True)
class Compilation:
    iree_version: str
    flags: tuple[str, ...]
    architecture: str
    features: tuple[str, ...]
    """The processor features that the code may use."""


@dataclass(frozen=True)
class Manifest:
    format_version: int
    origin: Origin
    options: ExportOptions
    """With every default filled in."""
    target_flags: tuple[str, ...]
    compilation: Compilation | None
    vocabulary_size: int
    max_seq_len: int
    end_tokens: tuple[int, ...]
    page_elements: int
    kernels: tuple[KernelChoice, ...]
    entries: dict[str, Signature]
    parameters: dict[str, TensorType]

    def batch_sizes(self, kind: str) -> tuple[int, ...]:
        """Of the entries named `prefill`, `decode` or `score`."""
        names = (name.partition("_bs") for name in self.entries)
        return tuple(int(size) for name, _, size in names if name == kind)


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
            "kv_cache_dtype": options.kv_cache_dtype,
            "paged_kv_block_size_elements_per_device": [manifest.page_elements],
        },
    }
