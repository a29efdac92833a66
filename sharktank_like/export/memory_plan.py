"""What a bundle takes of each device's memory, and how much cache fits beside the rest."""

import math
import os
from dataclasses import dataclass

from sharktank_like.bundle.manifest import Device, Manifest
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
            for device in self.devices
        ]
        if self.capacity_bytes is None:
            return "\n".join(lines)
        tokens = min(device.tokens_that_fit or 0 for device in self.devices)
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

    def page_bytes(device: Device) -> int:
        return device.page_elements * parse_dtype(manifest.kv_cache_dtype).itemsize

    def describe(device: Device) -> DeviceMemory:
        tenants, tokens = devices if is_shared else [device], None
        if capacity is not None:
            taken = sum(_weight_bytes(tenant) + (tenant.scratch_bytes or 0) for tenant in tenants)
            free = max(0, int(capacity * _USABLE_SHARE) - taken)
            tokens = free // sum(map(page_bytes, tenants)) * options.block_seq_stride
        return DeviceMemory(
            device.scope,
            _weight_bytes(device),
            page_bytes(device) // options.block_seq_stride,
            page_bytes(device) * options.device_block_count,
            device.scratch_bytes or 0,
            tokens,
        )

    return MemoryPlan(chip, capacity, tuple(map(describe, devices)))


def _weight_bytes(device: Device) -> int:
    types = device.parameters.values()
    return sum(math.prod(t.shape) * parse_dtype(t.dtype).itemsize for t in types)
