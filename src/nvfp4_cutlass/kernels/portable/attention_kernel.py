# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads annotations as part of the kernel's signature, so most arguments have none.
"""Attention for one new token, in Triton; see ops/attention.py.

Each key-value head's span is dealt out to PARTS programs, which a second launch joins.
"""

import torch
import triton
import triton.language as tl

from ...runtime.device import Gpu


@triton.jit
def _follow_predecessor(STARTS_EARLY: tl.constexpr):
    if STARTS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def _attend_to_part(
    query,
    keys,
    values,
    mask,
    span,
    means,
    log_totals,
    length,
    scale,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    STEP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    _follow_predecessor(STARTS_EARLY)
    kv_head, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch = kv_head // KV_HEADS
    first, end = tl.load(span + 2 * batch), tl.load(span + 2 * batch + 1)
    share = tl.cdiv(end - first, PARTS * STEP) * STEP
    first += part * share
    end = tl.minimum(end, first + share)

    heads = kv_head * GROUP + tl.arange(0, GROUP_TILE)
    is_head = tl.arange(0, GROUP_TILE) < GROUP
    across_key, across_value = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    in_key, in_value = across_key < KEY_SIZE, across_value < VALUE_SIZE
    q = tl.load(query + heads[:, None] * KEY_SIZE + across_key, is_head[:, None] & in_key, 0)

    largest = tl.full([GROUP_TILE], -1e30, tl.float32)  # finite, for a step that is all masked
    total = tl.zeros([GROUP_TILE], tl.float32)
    sums = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    for start in range(first, end, STEP):
        slots = start + tl.arange(0, STEP)
        rows, is_slot = (kv_head * length + slots)[:, None], slots < end
        k = tl.load(keys + rows * KEY_SIZE + across_key, is_slot[:, None] & in_key, 0)
        v = tl.load(values + rows * VALUE_SIZE + across_value, is_slot[:, None] & in_value, 0)
        is_seen = tl.load(mask + batch * length + slots, is_slot, 0) != 0
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP != 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(is_seen[None, :], scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        kept, weights = tl.exp(largest - raised), tl.exp(scores - raised[:, None])
        total = total * kept + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * kept[:, None], input_precision="ieee")
        largest = raised

    places = heads * PARTS + part
    tl.store(log_totals + places, largest + tl.log(total), is_head)
    is_wanted = (is_head & (total != 0))[:, None] & in_value
    tl.store(means + places[:, None] * VALUE_SIZE + across_value, sums / total[:, None], is_wanted)


@triton.jit
def _join_parts(
    means,
    log_totals,
    sinks,
    out,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PARTS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    _follow_predecessor(STARTS_EARLY)
    head, across = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE_TILE)
    places = head * PARTS + tl.arange(0, PARTS)
    logs = tl.load(log_totals + places)
    # Empty parts wrote no mean. Reading them anyway lets both loads go out together.
    parts = tl.load(
        means + places[:, None] * VALUE_SIZE + across[None, :], across[None, :] < VALUE_SIZE
    )
    sink = -1e30 if sinks is None else tl.load(sinks + head % HEADS).to(tl.float32)
    largest = tl.maximum(tl.max(logs), sink)
    weights = tl.exp(logs - largest)
    sums = tl.sum(tl.where(weights[:, None] == 0, 0, parts) * weights[:, None], 0)
    total = tl.sum(weights) + tl.exp(sink - largest)
    tl.store(out + head * VALUE_SIZE + across, sums / total, across < VALUE_SIZE)


def launch(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    span: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    softcap: float,
    gpu: Gpu,
) -> torch.Tensor:
    """Returns the attention's result. Every tensor must be contiguous."""
    (batch, heads, key_size), (_, kv_heads, length, value_size) = query.shape, values.shape
    group = heads // kv_heads
    group_tile, key_tile, value_tile = (
        max(16, triton.next_power_of_2(size)) for size in (group, key_size, value_size)
    )
    parts = min(32, triton.next_power_of_2(triton.cdiv(2 * gpu.sm_count, batch * kv_heads)))
    means = query.new_empty(batch, heads, parts, value_size, dtype=torch.float32)
    log_totals = query.new_empty(batch, heads, parts, dtype=torch.float32)
    out = query.new_empty(batch, heads, value_size)
    shared = {"VALUE_SIZE": value_size, "VALUE_TILE": value_tile, "PARTS": parts}
    shared |= {"STARTS_EARLY": gpu.arch >= 90, "launch_pdl": gpu.arch >= 90}
    step = 64 if max(key_tile, value_tile) * query.element_size() <= 256 else 32
    _attend_to_part[batch * kv_heads, parts](
        *(query, keys, values, mask.view(torch.uint8), span, means, log_totals, length, scale),
        *(softcap, group, key_size),
        GROUP_TILE=group_tile,
        KEY_TILE=key_tile,
        STEP=step,
        KV_HEADS=kv_heads,
        num_stages=2,
        **shared,
    )
    _join_parts[(batch * heads,)](means, log_totals, sinks, out, heads, **shared)
    return out
