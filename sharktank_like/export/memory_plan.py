"""What a bundle takes of each device's memory, and how much cache fits beside the rest."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from sharktank_like.bundle.manifest import TOKENS_PER_CALL, Device, Manifest
from sharktank_like.bundle.pools import CACHE, STATE, WINDOW_CACHE, Pool, dtype_of
from sharktank_like.export.targets import product_of, resolve_target
from sharktank_like.support.reporting import format_bytes
from sharktank_like.types.dtypes import parse_dtype

_USABLE_SHARE = 0.9  # the rest is for the driver and the allocator


@dataclass(frozen=True)
class DeviceMemory:
    scope: str
    weight_bytes: int
    cache_bytes_per_token: int
    cache_bytes: int
    """At `--device-block-count` pages."""
    scratch_bytes: int
    tokens_that_fit: int | None
    cache_bytes_per_sequence: int = 0
    """Of states and windows, which do not grow with its length."""


@dataclass(frozen=True)
class MemoryPlan:
    chip: str | None
    capacity_bytes: int | None
    devices: tuple[DeviceMemory, ...]

    def __str__(self) -> str:
        lines = [
            f"{device.scope}: weights {format_bytes(device.weight_bytes)}, "
            f"scratch {format_bytes(device.scratch_bytes)}, "
            f"cache {format_bytes(device.cache_bytes)} "
            f"({format_bytes(device.cache_bytes_per_token)} per token)"
            + f", and {format_bytes(device.cache_bytes_per_sequence)} per sequence"
            * bool(device.cache_bytes_per_sequence)
            for device in self.devices
        ]
        counts = [d.tokens_that_fit for d in self.devices if d.tokens_that_fit is not None]
        if self.capacity_bytes is None or not counts:
            return "\n".join(lines)
        tokens = min(counts)
        room = (
            f"{tokens:,} tokens of cache fit"
            if tokens
            else "weights and scratch leave no room for cache"
        )
        chip = f"{self.chip} ({format_bytes(self.capacity_bytes)})"
        return "\n".join([*lines, f"In {_USABLE_SHARE:.0%} of {chip}, {room}"])


def plan_memory(manifest: Manifest) -> MemoryPlan:
    options, devices = manifest.options, manifest.devices
    chip, capacity = product_of(options.target) or (None, None)
    is_shared = manifest.target == resolve_target("cpu").name
    if is_shared:
        chip, capacity = "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    held = {STATE: 1, WINDOW_CACHE: _window_pages(manifest)}

    def sequence_bytes(device: Device) -> int:
        return sum(count * _page_bytes(manifest, device, [pool]) for pool, count in held.items())

    def page_bytes(device: Device) -> int:
        return _page_bytes(manifest, device, [CACHE])

    def describe(device: Device) -> DeviceMemory:
        tenants, tokens = devices if is_shared else [device], None
        if capacity is not None:
            taken = sum(_weight_bytes(tenant) + (tenant.scratch_bytes or 0) for tenant in tenants)
            free = max(0, int(capacity * _USABLE_SHARE) - taken - sum(map(sequence_bytes, tenants)))
            if each := sum(map(page_bytes, tenants)):
                tokens = free // each * options.block_seq_stride
        return DeviceMemory(
            device.scope,
            _weight_bytes(device),
            page_bytes(device) // options.block_seq_stride,
            page_bytes(device) * options.device_block_count,
            device.scratch_bytes or 0,
            tokens,
            sequence_bytes(device),
        )

    return MemoryPlan(chip, capacity, tuple(map(describe, devices)))


def _page_bytes(manifest: Manifest, device: Device, pools: Sequence[Pool]) -> int:
    return sum(
        own.page_elements * parse_dtype(dtype_of(own.piece.pool, manifest.kv_cache_dtype)).itemsize
        for own in device.caches
        if own.piece.pool in pools
    )


def _window_pages(manifest: Manifest) -> int:
    tokens = manifest.reaches.get(WINDOW_CACHE, 0) + TOKENS_PER_CALL
    return min(tokens, manifest.max_seq_len) // manifest.options.block_seq_stride + 2


def _weight_bytes(device: Device) -> int:
    types = device.parameters.values()
    return sum(math.prod(t.shape) * parse_dtype(t.dtype).itemsize for t in types)
