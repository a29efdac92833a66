"""Slicing follows from a layout's declaration, and commutes exactly with dequantizing."""

import itertools
import random

import numpy as np
import pytest
import torch

import sharktank_like as stl
from sharktank_like.sharding.cuts import balanced_cuts, even_cuts, head_cuts
from sharktank_like.types.layouts import WHOLE
from sharktank_like.types.packing import pack_bits, unpack_bits
from sharktank_like.types.tensors import stack
from tests.helpers.layouts import LAYOUTS, random_tensor


@pytest.mark.parametrize("bits", range(1, 8))
def test_packing_is_numpys_little_endian_bit_order(bits):
    codes = torch.randint(2**bits, (3, 21), dtype=torch.uint8)
    stream = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little")
    expected = np.packbits(stream.reshape(3, -1), axis=-1, bitorder="little")
    packed = pack_bits(codes, bits)
    assert np.array_equal(packed[:, : expected.shape[1]], expected)
    assert unpack_bits(packed, bits, 21).equal(codes)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("seed", range(8))
def test_slices_of_slices_decode_to_slices_of_the_values(name, seed, tmp_path):
    chance = random.Random(seed)
    shape = [3] * (seed % 2) + [chance.randint(1, 200), chance.randint(1, 600)]
    tensor = random_tensor(name, shape, seed)
    values = tensor.dequantize()
    assert list(values.shape) == shape
    for _ in range(5):
        axis = chance.randrange(len(shape))
        span = range(*sorted(chance.sample(range(tensor.shape[axis] + 1), 2)))
        tensor, values = tensor.narrow(axis, span), values.narrow(axis, span.start, len(span))
        assert tensor.dequantize().equal(values)
        assert tensor.decode_rows(torch.tensor([len(values) - 1, 0])).equal(values[[-1, 0]])
    stl.Dataset({}, stl.Theta({"w": tensor})).save(tmp_path / "d.irpa")
    assert stl.load(tmp_path / "d.irpa").root_theta.tensor("w").dequantize().equal(values)


def test_both_sides_of_a_cut_inside_a_group_keep_its_scale():
    tensor = random_tensor("int4 in groups of 128", (4, 400))
    scales = tensor.planes["scale"].load()
    left, right = tensor.narrow(1, range(200)), tensor.narrow(1, range(200, 400))
    assert left.planes["scale"].load().equal(scales[:, :2])
    assert right.planes["scale"].load().equal(scales[:, 1:])
    assert (tensor.block_sizes(1), tensor.block_sizes(0)) == ({128}, set())
    assert WHOLE not in random_tensor("fp8 per tensor", (4, 4)).block_sizes(1)


@pytest.mark.parametrize(
    ("size", "parts", "blocks", "lengths"),
    [
        (96, 2, {32}, [64, 32]),
        (11008, 2, {32, 256}, [22 * 256, 21 * 256]),
        (100, 2, {32}, [64, 36]),
        (256, 2, {32, 256}, [128, 128]),
        (64, 3, {32}, [22, 21, 21]),
        (97, 2, set(), [49, 48]),
    ],
)
def test_cuts_follow_blocks_where_they_can(size, parts, blocks, lengths):
    assert [len(cut) for cut in even_cuts(size, parts, blocks)] == lengths


@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (9, 3), (7, 1), (12, 12), (40, 8)])
def test_every_query_head_lands_once_beside_its_kv_head(heads, kv_heads):
    for size in range(1, heads + 1):
        cuts = head_cuts(heads, kv_heads, size)
        assert len(cuts) == size
        assert [head for queries, _ in cuts for head in queries] == list(range(heads))
        for queries, kv in cuts:
            local = [kv[number // (len(queries) // len(kv))] for number in range(len(queries))]
            assert local == [head // (heads // kv_heads) for head in queries]


@pytest.mark.parametrize("seed", range(20))
def test_stages_are_as_balanced_as_any(seed):
    chance = random.Random(seed)
    weights = [chance.choice([1, 5, 6, 40]) for _ in range(chance.randint(1, 9))]
    parts = chance.randint(1, len(weights))

    def heaviest(ends):
        return max(sum(weights[a:b]) for a, b in itertools.pairwise([0, *ends, len(weights)]))

    cuts = balanced_cuts(weights, parts)
    assert len(cuts) == parts
    assert all(cuts)
    best = min(map(heaviest, itertools.combinations(range(1, len(weights)), parts - 1)))
    assert heaviest([cut.stop for cut in cuts[:-1]]) == best


@pytest.mark.parametrize("name", LAYOUTS)
def test_stacking_and_reordering_commute_with_decoding(name):
    tensors = [random_tensor(name, (6, 300), seed) for seed in range(3)]
    assert stack(tensors, "w").dequantize().equal(torch.stack([t.dequantize() for t in tensors]))
    order = torch.tensor([4, 0, 5])
    if tensors[0].block_sizes(0):
        with pytest.raises(stl.InputError, match="cannot move"):
            tensors[0].take_rows(order)
    else:
        assert tensors[0].take_rows(order).dequantize().equal(tensors[0].dequantize()[order])
