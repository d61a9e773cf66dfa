"""Multiplies groups of rows by float matrices, without ever reading the groups' sizes on the host.

torch's grouped_mm has a kernel only for bf16 on sm_90 and sm_10x. Elsewhere it copies the sizes to
the host, so there the rows are padded to tiles of one height, and multiplied as one batch.

In this module `ends` is int32 [E], never falls, and never exceeds the number of rows.
"""

from typing import Any

import torch
from torch.nn.functional import pad

from ..runtime.device import gpu_of
from ..runtime.operator import LIBRARY

_MOST_GROUPS = 1023  # torch's kernel refuses more.
_ALIGNMENT = 8  # This many bf16 values are the 16 bytes to which torch's kernel wants rows aligned.


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Returns rows[start:end] @ matrices[e] for each group e, with gradients to both.

    Rows past the last end get arbitrary values, and so do their gradients.
    """
    result: torch.Tensor = torch.ops.nvfp4_cutlass.float_groups(rows, matrices, ends)
    return result


def has_kernel(rows: torch.Tensor, groups: int) -> bool:
    gpu = gpu_of(rows.device)
    return (
        gpu is not None
        and gpu.arch // 10 in (9, 10)
        and rows.dtype == torch.bfloat16
        and groups <= _MOST_GROUPS
        and hasattr(torch.nn.functional, "grouped_mm")  # It is public since torch 2.10.
    )


def group_sums(rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Returns the float32 sum of each group's rows, which has the same bits on every run."""
    if not rows.numel() or not len(ends):
        return rows.new_zeros(len(ends), *rows.shape[1:], dtype=torch.float32)
    offsets = pad(ends.long(), (1, 0))
    return torch.segment_reduce(rows.float(), "sum", offsets=offsets, unsafe=True, initial=0)


class Tiles:
    """Cuts each group into tiles of one height, of which the last is padded.

    The count of tiles is the most that any sizes could need. The height is about half of an average
    group, so padding adds at most half as many rows again, and there are at most three tiles for
    each group.
    """

    def __init__(self, ends: torch.Tensor, rows: int) -> None:
        ends, last = ends.long(), len(ends) - 1
        height = rows // (2 * len(ends)) + 1
        count = min(rows, (rows + len(ends) * (height - 1)) // height)
        starts = pad(ends[:-1], (1, 0))
        counts = (ends - starts + height - 1) // height
        self.ends = counts.cumsum(0)
        # A row's place among the tiles is its own index plus its group's shift.
        shifts = (self.ends - counts) * height - starts
        places = torch.arange(count * height, device=ends.device)
        self.groups = torch.searchsorted(self.ends, places[:count], right=True).clamp(max=last)
        sources = places.view(count, height) - shifts[self.groups, None]
        self._is_padding = (sources >= ends[self.groups, None])[..., None]
        self._sources = sources.clamp(max=rows - 1)
        own = torch.searchsorted(ends, places[:rows], right=True).clamp(max=last)
        self._places = (places[:rows] + shifts[own]).clamp(max=count * height - 1)

    def tiled(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns [rows, K] as [tiles, height, K], padded with zeros."""
        return rows[self._sources].masked_fill_(self._is_padding, 0)

    def untiled(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles.flatten(0, 1)[self._places]


def _aligned(tensor: torch.Tensor, axes: int = 1) -> torch.Tensor:
    """Returns a row-major tensor whose last `axes` are padded with zeros for torch's kernel."""
    padding = [side for size in tensor.shape[: -axes - 1 : -1] for side in (0, -size % _ALIGNMENT)]
    tensor = (pad(tensor, padding) if any(padding) else tensor).contiguous()
    if tensor.data_ptr() % (_ALIGNMENT * tensor.itemsize):
        tensor = tensor.clone()
    return tensor.view(-1).view(tensor.shape)  # An axis of size 1 may have had any stride.


def _products(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    width = matrices.shape[2]
    if not rows.numel() or not matrices.numel():
        return rows.new_zeros(len(rows), width)
    if has_kernel(rows, len(ends)):
        padded = torch.nn.functional.grouped_mm(_aligned(rows), _aligned(matrices, 2), offs=ends)
        return padded[:, :width].contiguous()
    tiles = Tiles(ends, len(rows))
    with torch.autocast(rows.device.type, enabled=False):
        return tiles.untiled(tiles.tiled(rows) @ matrices[tiles.groups])


def _outer_products(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Returns a[start:end].T @ b[start:end] for each group."""
    height, width = a.shape[1], b.shape[1]
    if not a.numel() or not b.numel() or not len(ends):
        return a.new_zeros(len(ends), height, width)
    if has_kernel(a, len(ends)):
        padded = torch.nn.functional.grouped_mm(_aligned(a).T, _aligned(b), offs=ends)
        # torch allocates the result uninitialized, and promises nothing for a group without rows.
        is_empty = (ends == pad(ends[:-1], (1, 0)))[:, None, None]
        return padded[:, :height, :width].contiguous().masked_fill_(is_empty, 0)
    tiles = Tiles(ends, len(a))
    with torch.autocast(a.device.type, enabled=False):
        return group_sums(tiles.tiled(a).mT @ tiles.tiled(b), tiles.ends).to(a.dtype)


def _save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (rows, matrices, ends), needs = ctx.saved_tensors, ctx.needs_input_grad
    to_rows = grouped_mm(grad, matrices.mT, ends) if needs[0] else None
    to_matrices = torch.ops.nvfp4_cutlass.float_groups_outer(rows, grad, ends) if needs[1] else None
    return to_rows, to_matrices, None


# As operators, these hide their choices from a tracer, so one graph serves any number of rows.
for _name, _real, _fake in (
    ("float_groups", _products, lambda a, b, ends: a.new_empty(a.shape[0], b.shape[2])),
    (
        "float_groups_outer",
        _outer_products,
        lambda a, b, ends: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]),
    ),
):
    LIBRARY.define(f"{_name}(Tensor a, Tensor b, Tensor ends) -> Tensor")
    LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nvfp4_cutlass::{_name}", _fake, lib=LIBRARY)
torch.library.register_autograd(
    "nvfp4_cutlass::float_groups", _backward, setup_context=_save, lib=LIBRARY
)
