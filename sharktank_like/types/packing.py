"""Codes of fewer than 8 bits, packed along the last axis.

Every 8 codes take `bits` bytes, with the first code in the lowest bits of the first byte.
"""

import torch
from torch.nn import functional


def packed_size(count: int, bits: int) -> int:
    return -(-count // 8) * bits


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From one unsigned code per element to uint8."""
    eights = functional.pad(codes.to(torch.uint8), (0, -codes.shape[-1] % 8))
    lanes = _as_words(eights)  # one code in each byte
    words = torch.zeros_like(lanes)
    for number in range(8):
        words |= ((lanes >> 8 * number) & 0xFF) << bits * number
    return words.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2).contiguous()


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes of each row, as uint8."""
    eights = functional.pad(packed.unflatten(-1, (-1, bits)), (0, 8 - bits)).flatten(-2)
    words = _as_words(eights)
    lanes = torch.zeros_like(words)
    for number in range(8):
        lanes |= ((words >> bits * number) & (2**bits - 1)) << 8 * number
    return lanes.view(torch.uint8)[..., :count]


def _as_words(data: torch.Tensor) -> torch.Tensor:
    """Through one axis, since `contiguous` leaves any stride on an axis of size 1."""
    return data.contiguous().view(-1).view(torch.int64).view(*data.shape[:-1], -1)
