"""A call that looks like an earlier one skips its formula, so unlike calls must not look alike."""

import itertools
import math

import pytest
import torch

import flopsx


def totals(profiler, name):
    rows = [op for op in profiler.result().ops if op.name == name]
    return sum(op.flops for op in rows), sum(op.bytes for op in rows)


@pytest.mark.parametrize("rank", range(1, 8))
def test_a_change_in_any_one_dimension_is_seen(rank):
    for dim, size in itertools.product(range(rank), (0, 1, 3)):
        shapes = [[2] * rank, [size if each == dim else 2 for each in range(rank)]] * 3
        tensors = [torch.ones(shape) for shape in shapes]
        with flopsx.profile() as profiler:
            for each in tensors:
                each.neg()
        elements = sum(map(math.prod, shapes))
        assert totals(profiler, "aten::neg") == (elements, 8 * elements)


@pytest.mark.parametrize("rank", range(1, 7))
def test_a_broadcast_in_any_one_dimension_is_seen(rank):
    whole = torch.ones([2] * rank)
    for dim in range(rank):
        tensors = [whole, whole.narrow(dim, 0, 1).expand_as(whole)] * 3
        with flopsx.profile() as profiler:
            for each in tensors:
                each.neg()
        assert totals(profiler, "aten::neg") == (6 * 2**rank, 3 * (8 + 6) * 2**rank)


def test_the_order_of_sizes_is_seen():
    shapes = list(itertools.permutations((2, 3, 5, 7)))[::2] * 2
    tensors = [torch.ones(shape) for shape in shapes]
    with flopsx.profile() as profiler:
        for each in tensors:
            each.sum(0)
    assert totals(profiler, "aten::sum")[1] == sum(4 * (210 + 210 // shape[0]) for shape in shapes)
