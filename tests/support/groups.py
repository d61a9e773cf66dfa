"""Inputs for grouped_gemm, and the check of its result."""

import itertools

import torch

from tests.support.oracle import assert_product, random_operand


def tokens(kind, rows, k, device, layout="linear"):
    scale = torch.rand(rows, device=device) + 0.5
    return random_operand(kind, (rows, k), device, layout, scale, (0x30, 0x40))


def ends_of(counts, device):
    return torch.tensor(list(itertools.accumulate(counts)), dtype=torch.int32, device=device)


def assert_grouped(result, a, b, counts, alpha=1.0, bias=None):
    start = 0
    for group, count in enumerate(counts):
        rows, start = slice(start, start + count), start + count
        if count:
            assert_product(
                result[rows], a[rows], b[group], alpha, None if bias is None else bias[group]
            )
    assert (result[start:] == 0).all()
