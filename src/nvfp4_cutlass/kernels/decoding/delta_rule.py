# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
"""One step of the gated delta rule, in place; see ops/delta_rule.py.

The columns of a head's state do not affect each other. So a program holds a few whole columns in
registers, and reads and writes each value once.
"""

import torch
import triton
import triton.language as tl

from ...runtime.device import Gpu
from . import early_start
from .early_start import let_successor_start, prefetch_to_l2, wait_for_predecessor

_COLUMNS = 32  # This many float32 values fill a cache line.


@triton.jit
def _update_state(
    state,
    query,
    key,
    value,
    decay,
    beta,
    out,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DECAYS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    state += head * KEY_SIZE * VALUE_SIZE
    if STARTS_EARLY:
        let_successor_start()
        # Between them, a head's programs prefetch all of its state.
        count = tl.minimum(VALUE_SIZE - first, COLUMNS) * KEY_SIZE
        prefetch_to_l2(state + first * KEY_SIZE, count, ROWS * COLUMNS)
        wait_for_predecessor()
    rows, columns = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    places = state + rows * VALUE_SIZE + columns
    held = tl.load(places, is_row & is_column, 0)
    q = tl.load(query + head * KEY_SIZE + rows, is_row, 0)
    k = tl.load(key + head * KEY_SIZE + rows, is_row, 0)
    v = tl.load(value + head * VALUE_SIZE + columns, is_column, 0)
    rate = tl.load(beta + head)
    held *= tl.load(decay + head * DECAYS + rows % DECAYS)
    held += k * ((v - tl.sum(held * k, 0, keep_dims=True)) * rate)
    tl.store(places, held, is_row & is_column)
    tl.store(out + head * VALUE_SIZE + columns, tl.sum(held * q, 0, keep_dims=True), is_column)


def launch(
    state: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
    gpu: Gpu,
) -> torch.Tensor:
    """Does what ops.delta_rule.step does. Every tensor must be contiguous."""
    batch, heads, key_size, value_size = state.shape
    out, rows = value.new_empty(value.shape), triton.next_power_of_2(key_size)
    _update_state[batch * heads, triton.cdiv(value_size, _COLUMNS)](
        *(state, query, key, value, decay, beta, out),
        *(key_size, value_size, decay.shape[2], rows, _COLUMNS),
        num_warps=min(16, max(1, rows // 16)),
        **early_start.options(gpu),
    )
    return out
