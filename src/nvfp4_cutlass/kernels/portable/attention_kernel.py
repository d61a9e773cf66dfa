# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads annotations as part of the kernel's signature, so most arguments have none.
"""Attention for a few new tokens, in Triton; see ops/attention.py.

A key-value head has a row of queries for each token and each head of its group. A program takes a
tile of those rows and one part of the span, and a second launch joins the parts. The batch, the
room and the counts of tokens and parts are run-time values, so that a new size compiles nothing.
"""

import torch
import triton
import triton.language as tl

from ...runtime.device import Gpu

_MOST_PARTS = 32


@triton.jit
def _follow_predecessor(STARTS_EARLY: tl.constexpr):
    if STARTS_EARLY:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit(do_not_specialize=["tokens"])
def _attend_to_part(
    query,
    keys,
    values,
    mask,
    span,
    means,
    log_totals,
    length,
    tokens,
    scale,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    STEP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    _follow_predecessor(STARTS_EARLY)
    kv_head, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    batch = kv_head // KV_HEADS
    first, end = tl.load(span + 2 * batch), tl.load(span + 2 * batch + 1)
    share = tl.cdiv(end - first, parts * STEP) * STEP
    first += part * share
    end = tl.minimum(end, first + share)

    own_rows = tl.program_id(2) * ROW_TILE + tl.arange(0, ROW_TILE)
    own_tokens, is_head = batch * tokens + own_rows // GROUP, own_rows < tokens * GROUP
    heads = (own_tokens * KV_HEADS + kv_head % KV_HEADS) * GROUP + own_rows % GROUP
    across_key, across_value = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    in_key, in_value = across_key < KEY_SIZE, across_value < VALUE_SIZE
    q = tl.load(query + heads[:, None] * KEY_SIZE + across_key, is_head[:, None] & in_key, 0)

    largest = tl.full([ROW_TILE], -1e30, tl.float32)  # finite, for a step that is all masked
    total = tl.zeros([ROW_TILE], tl.float32)
    sums = tl.zeros([ROW_TILE, VALUE_TILE], tl.float32)
    for start in range(first, end, STEP):
        slots = start + tl.arange(0, STEP)
        rows, is_slot = (kv_head * length + slots)[:, None], slots < end
        k = tl.load(keys + rows * KEY_SIZE + across_key, is_slot[:, None] & in_key, 0)
        v = tl.load(values + rows * VALUE_SIZE + across_value, is_slot[:, None] & in_value, 0)
        if ONE_TOKEN:
            is_seen = (tl.load(mask + batch * length + slots, is_slot, 0) != 0)[None, :]
        else:
            flags = mask + own_tokens[:, None] * length + slots[None, :]
            is_seen = tl.load(flags, is_head[:, None] & is_slot[None, :], 0) != 0
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP != 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(is_seen, scores, -float("inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        kept, weights = tl.exp(largest - raised), tl.exp(scores - raised[:, None])
        total = total * kept + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * kept[:, None], input_precision="ieee")
        largest = raised

    places = heads * parts + part
    tl.store(log_totals + places, largest + tl.log(total), is_head)
    is_wanted = (is_head & (total != 0))[:, None] & in_value
    tl.store(means + places[:, None] * VALUE_SIZE + across_value, sums / total[:, None], is_wanted)


@triton.jit(do_not_specialize=["parts"])
def _join_parts(
    means,
    log_totals,
    sinks,
    out,
    parts,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    STARTS_EARLY: tl.constexpr,
):
    _follow_predecessor(STARTS_EARLY)
    head, across = tl.program_id(0).to(tl.int64), tl.arange(0, VALUE_TILE)
    places, is_part = head * parts + tl.arange(0, MOST_PARTS), tl.arange(0, MOST_PARTS) < parts
    logs = tl.load(log_totals + places, is_part, -float("inf"))
    # Empty parts wrote no mean. Reading them anyway lets both loads go out together.
    is_wanted = is_part[:, None] & (across[None, :] < VALUE_SIZE)
    own = tl.load(means + places[:, None] * VALUE_SIZE + across[None, :], is_wanted)
    sink = -1e30 if sinks is None else tl.load(sinks + head % HEADS).to(tl.float32)
    largest = tl.maximum(tl.max(logs), sink)
    weights = tl.exp(logs - largest)
    sums = tl.sum(tl.where(weights[:, None] == 0, 0, own) * weights[:, None], 0)
    total = tl.sum(weights) + tl.exp(sink - largest)
    tl.store(out + head * VALUE_SIZE + across, sums / total, across < VALUE_SIZE)


def _tile(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def tiling(
    group: int, one_token: bool, key_size: int, value_size: int, element_size: int, gpu: Gpu
) -> dict[str, int]:
    """Returns the tiles and stages of a program, which fit in the GPU's shared memory."""
    key_tile, value_tile = _tile(key_size), _tile(value_size)
    # The sums stay in registers, which limits the rows.
    rows = min(_tile(group) if one_token else 32, _tile(8192 // max(key_tile, value_tile)), 64)
    step = 64 if max(key_tile, value_tile) * element_size <= 256 else 32
    elements = rows * key_tile + step * (key_tile + value_tile)
    fits = elements * element_size + 8 * rows * step <= gpu.shared_memory
    tiles = {"ROW_TILE": rows, "KEY_TILE": key_tile, "VALUE_TILE": value_tile}
    return tiles | ({"STEP": step, "num_stages": 2} if fits else {"STEP": 16, "num_stages": 1})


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
    (batch, tokens, heads, key_size), (_, kv_heads, length, value_size) = query.shape, values.shape
    group = heads // kv_heads
    tiles = tiling(group, tokens == 1, key_size, value_size, query.element_size(), gpu)
    row_tiles = triton.cdiv(tokens * group, tiles["ROW_TILE"])
    parts = triton.next_power_of_2(triton.cdiv(2 * gpu.sm_count, batch * kv_heads * row_tiles))
    parts = min(_MOST_PARTS, parts)
    means = query.new_empty(batch, tokens, heads, parts, value_size, dtype=torch.float32)
    log_totals = query.new_empty(batch, tokens, heads, parts, dtype=torch.float32)
    out = query.new_empty(batch, tokens, heads, value_size)
    early = {"STARTS_EARLY": gpu.arch >= 90, "launch_pdl": gpu.arch >= 90}
    _attend_to_part[batch * kv_heads, parts, row_tiles](
        *(query, keys, values, mask.view(torch.uint8), span, means, log_totals),
        *(length, tokens, scale, softcap, group, key_size, value_size),
        KV_HEADS=kv_heads,
        ONE_TOKEN=tokens == 1,
        **tiles,
        **early,
    )
    _join_parts[(batch * tokens * heads,)](
        *(means, log_totals, sinks, out, parts, heads, value_size),
        VALUE_TILE=tiles["VALUE_TILE"],
        MOST_PARTS=_MOST_PARTS,
        **early,
    )
    return out
