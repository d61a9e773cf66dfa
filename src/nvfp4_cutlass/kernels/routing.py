"""Groups as the table of tiles that grouped kernels walk over; see cpp/routing.cuh."""

import math
from ctypes import c_int32, c_void_p
from dataclasses import replace

import torch

from ..runtime.kernel import Kernel, Queue, Struct, ints
from ..runtime.memory import ceil_div
from ..runtime.placeholders import address_of
from ..runtime.steps import Steps
from . import abi
from .call import Call, Groups, Problem


class Table(Struct):
    cpp_name = "routing::Table"
    _fields_ = (("tiles", c_void_p), ("tile_tokens", c_int32))


class Args(Struct):
    cpp_name = "routing::Args"
    _fields_ = (
        ("first", Table),
        ("second", Table),
        ("rows", c_int32),
        ("ends", c_void_p),
        ("out", abi.Output),
        *ints("groups columns"),
        ("ids", abi.Ids),
        ("tokens_of_rows", c_void_p),
        ("rows_of_pairs", c_void_p),
        ("top_k", c_int32),
        ("queue", Queue),
    )


KERNEL = Kernel("routing", "routing.cuh", "routing::run", Args)


def _new_table(steps: Steps, rows: int, groups: int, tokens: int) -> torch.Tensor:
    """With room for the worst case, in which every group's last tile has one token."""
    used = min(rows, groups)
    return steps.scratch((1 + used + (rows - used) // tokens, 4), torch.int32)


def with_table(steps: Steps, call: Call, tokens: int) -> Call:
    """`call`, with any groups in a form that a kernel with tiles of `tokens` takes."""
    if call.groups is None or call.groups.ends is None:
        return call
    _, rows, columns = call.out.shape
    ends = steps.contiguous(call.groups.ends)
    tiles = _new_table(steps, rows, len(ends), tokens)
    args = Args(
        first=Table(address_of(tiles), tokens),
        rows=rows,
        ends=address_of(ends),
        out=abi.output(call.out),
        groups=len(ends),
        columns=columns,
    )
    steps.launch(KERNEL, args)
    return replace(call, groups=Groups(tiles=tiles))


def sort(
    steps: Steps, ids: torch.Tensor, experts: int, tokens: tuple[int, int]
) -> tuple[Groups, Groups, torch.Tensor]:
    """Groups for a product that gathers its tokens and for one after it, and each pair's row."""
    pairs = ids.numel()
    first, second = (_new_table(steps, pairs, experts, each) for each in tokens)
    tokens_of_rows, rows_of_pairs = (steps.scratch((pairs,), torch.int32) for _ in range(2))
    args = Args(
        first=Table(address_of(first), tokens[0]),
        second=Table(address_of(second), tokens[1]),
        rows=pairs,
        ids=abi.ids(ids, experts),
        tokens_of_rows=address_of(tokens_of_rows),
        rows_of_pairs=address_of(rows_of_pairs),
        top_k=ids.shape[1],
    )
    steps.launch(KERNEL, args)
    return Groups(tiles=first, gather=tokens_of_rows), Groups(tiles=second), rows_of_pairs


def expected_groups(rows: int, groups: int) -> float:
    """That have any rows, if each row chooses at random."""
    return groups * (1 - (1 - 1 / groups) ** rows)


def expected_tiles(p: Problem, tokens: int) -> float:
    """Of tokens. Groups vary by chance, and by a tenth because routers have favourites."""
    mean = p.m / p.groups
    spread = math.sqrt(mean + (mean / 10) ** 2)
    if spread > tokens:
        return p.m / tokens + p.groups / 2
    edges = range(tokens, tokens * ceil_div(int(mean + 4 * spread), tokens) + 1, tokens)
    further = sum(math.erfc((edge + 0.5 - mean) / spread / math.sqrt(2)) / 2 for edge in edges)
    return expected_groups(p.m, p.groups) + p.groups * further
