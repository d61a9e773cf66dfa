"""Parts of an NVFP4Tensor, cat and stack are all exact."""

import random

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.oracle import filled, random_operand

SCALE_SHAPES = [None, 0.25, (), (3, 1), (1, 300), (3, 300)]


def operand(shape, device, layout, scale):
    if isinstance(scale, tuple):
        scale = 2.0 ** torch.randint(-3, 4, scale, device=device)
    return random_operand("nvfp4", shape, device, layout, scale)


def assert_exact(tensor, values):
    assert tensor.shape == values.shape
    assert torch.equal(tensor.dequantize(torch.float64), values)


@pytest.mark.parametrize("scale", SCALE_SHAPES, ids=str)
def test_random_indices(device, layout, scale):
    t, chance = operand((3, 300, 80), device, layout, scale), random.Random(0)

    def index(size):
        edges = [None, 0, 1, 128, 256, -1, size // 2, size + 5]
        whole = slice(chance.choice(edges), chance.choice(edges), chance.choice([None, None, 2]))
        return chance.choice([whole, whole, chance.randrange(-size, size)])

    for key in [1, (..., slice(5, 9), slice(None)), *((index(3), index(300)) for _ in range(40))]:
        assert_exact(t.given[key], t.values[key])


def test_parts_are_views_where_the_layout_allows(layout):
    t = operand((3, 300, 64), "cpu", layout, (3, 1)).given
    part = t[1:, 128:]
    for name in ("data", "scales", "global_scale"):
        storages = [
            getattr(each, name).untyped_storage().data_ptr() for each in (t, part, t.clone())
        ]
        assert storages[0] == storages[1] != storages[2]
    assert (t.ndim, t[0].ndim, t.nbytes) == (3, 2, t.data.numel() + t.scales.numel() + 12)


@pytest.mark.parametrize("scale", SCALE_SHAPES, ids=str)
def test_each_part_keeps_its_global_scale(device, layout, scale):
    first = operand((3, 300, 32), device, layout, scale)
    fewer, alike = (operand((3, rows, 32), device, "linear", 0.5) for rows in (7, 300))
    joined = nv.cat([first.given, fewer.given])
    assert joined.layout == layout
    assert_exact(joined, torch.cat([first.values, fewer.values], 1))
    assert_exact(nv.stack([first.given, alike.given]), torch.stack([first.values, alike.values]))


ONES = filled((4, 32), "cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ONES[:, :16], ValueError, "not along K"),
        (lambda: ONES[[0, 1]], TypeError, "ints or slices"),
        (lambda: ONES[4], IndexError, "out of bounds"),
        (lambda: ONES[0, :, :], IndexError, "too many indices"),
        (lambda: nv.cat([]), ValueError, "must not be empty"),
        (lambda: nv.cat(ONES), TypeError, "must be a list"),
        (lambda: nv.cat([ONES, filled((4, 16), "cpu")]), ValueError, "differ only in their rows"),
        (lambda: nv.stack([ONES, ONES[1:]]), ValueError, "one shape"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
