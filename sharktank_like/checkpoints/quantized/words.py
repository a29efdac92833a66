"""Codes that are packed into int32 words, from the low bits up: our own order, as bytes."""

import torch
from torch.nn import functional

from sharktank_like.types.packing import pack_bits, packed_size, unpack_bits


def word_count(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def words_to_bytes(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """A plane of `count` codes in each row."""
    data = words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    missing = (count if bits == 8 else packed_size(count, bits)) - data.shape[-1]
    return functional.pad(data, (0, missing)) if missing else data


def unpack_words(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    data = words_to_bytes(words, bits, count)
    return data if bits == 8 else unpack_bits(data, bits, count)


def pack_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    data = codes if bits == 8 else pack_bits(codes, bits)
    missing = 4 * word_count(codes.shape[-1], bits) - data.shape[-1]
    words = functional.pad(data, (0, missing)).contiguous().view(-1).view(torch.int32)
    return words.view(len(codes), -1)
