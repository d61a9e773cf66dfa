# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""Triton kernels for the steps around a peer's two products."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit
def _swiglu(both, out, size, INNER: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = both + index + index // INNER * INNER
    gate = tl.load(at, index < size).to(tl.float32)
    up = tl.load(at + INNER, index < size).to(tl.float32)
    tl.store(out + index, gate * tl.sigmoid(gate) * up, index < size)


@triton.jit
def _sum_rows(
    rows, places, weights, out, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        row = pair if places is None else tl.load(places + pair)
        values = tl.load(rows + row * WIDTH + column, column < WIDTH).to(tl.float32)
        total += values if weights is None else values * tl.load(weights + pair)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """Returns silu(gate) * up, where `both` is [rows, 2 I] with the gate first."""
    out = both.new_empty(len(both), both.shape[1] // 2)
    _swiglu[(triton.cdiv(out.numel(), _BLOCK),)](both, out, out.numel(), out.shape[1], _BLOCK)
    return out


def sum_rows(
    rows: torch.Tensor, places: torch.Tensor | None, weights: torch.Tensor | None
) -> torch.Tensor:
    """Sums weights[t, k] * rows[places[t, k]] over k. Without places, the rows are in order."""
    like = places if weights is None else weights
    assert like is not None
    (tokens, top_k), width = like.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    grid = (tokens, triton.cdiv(width, _BLOCK))
    _sum_rows[grid](rows, places, weights, out, top_k, width, _BLOCK)
    return out
