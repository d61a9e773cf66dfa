"""Conversions between the linear and the blocked layout of block scales."""

import math
from ctypes import c_int64, c_void_p
from typing import NamedTuple

import torch

from ..runtime.kernel import Kernel, Queue, Struct, struct_fields
from ..runtime.memory import ceil_div
from ..runtime.operator import can_bypass
from ..runtime.placeholders import address_of, has_aligned_rows
from ..runtime.plan import Result
from ..runtime.planner import Planner
from ..runtime.steps import Steps
from .dtypes import SCALE_DTYPES, check_tensor

LAYOUTS = ("linear", "blocked")


class Args(Struct):
    cpp_name = "scale_layout::Args"
    _fields_ = (
        ("linear", c_void_p),
        *struct_fields("batch_stride row_stride column_stride", c_int64),
        ("blocked", c_void_p),
        *struct_fields("batch rows columns to_blocked", c_int64),
        ("queue", Queue),
    )


KERNEL = Kernel("scale_layout", "elementwise/scale_layout.cuh", "scale_layout::run", Args)


def check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be 'linear' or 'blocked', got {layout!r}")


def tile_counts(rows: int, cols: int) -> tuple[int, int]:
    return ceil_div(rows, 128), ceil_div(cols, 4)


def padded_extent(rows: int, cols: int, layout: str) -> tuple[int, int]:
    """Returns the rows and columns of scales that a layout stores, with its padding."""
    down, across = tile_counts(rows, cols)
    return (down * 128, across * 4) if layout == "blocked" else (rows, cols)


def blocked_size(rows: int, cols: int) -> int:
    down, across = tile_counts(rows, cols)
    return down * across * 512


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Returns linear scales [..., rows, cols] as blocked ones [..., bytes], with zero padding."""
    check_tensor("scales", scales, SCALE_DTYPES)
    if scales.ndim < 2:
        raise ValueError(f"scales must have shape [..., rows, cols], got {list(scales.shape)}")
    *lead, rows, cols = scales.shape
    linear = scales.view(torch.uint8).reshape(math.prod(lead), rows, cols)
    blocked = _converted(linear, rows, cols, "blocked")
    return blocked.reshape(*lead, blocked_size(rows, cols)).view(scales.dtype)


def from_blocked(blocked: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Returns blocked scales as linear ones [..., rows, cols].

    `blocked` is [..., padded bytes], or any shape whose last dimensions hold that many bytes. A
    flat run of several matrices gives [batch, rows, cols].
    """
    check_tensor("blocked", blocked, SCALE_DTYPES)
    for name, count in (("rows", rows), ("cols", cols)):
        if not isinstance(count, (int, torch.SymInt)) or count < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, got {count!r}")
    size = blocked_size(rows, cols)
    lead = _leading_shape(blocked, size)
    if lead is None:
        raise ValueError(
            f"blocked has shape {list(blocked.shape)}, but {rows} x {cols} scales take {size} "
            "bytes for each matrix"
        )
    source = blocked.view(torch.uint8).reshape(math.prod(lead), size)
    linear = _converted(source, rows, cols, "linear")
    return linear.view(*lead, rows, cols).view(blocked.dtype)


def _leading_shape(blocked: torch.Tensor, size: int) -> tuple[int, ...] | None:
    for start in range(blocked.ndim - 1, -1, -1):
        if math.prod(blocked.shape[start:]) == size:
            return tuple(blocked.shape[:start])
    return (blocked.numel() // size,) if size and blocked.numel() % size == 0 else None


class _Conversion(NamedTuple):
    source: torch.Tensor  # uint8, with one leading axis
    rows: int
    cols: int
    layout: str  # to convert to


def _converted(source: torch.Tensor, rows: int, cols: int, layout: str) -> torch.Tensor:
    # A tracer gets the PyTorch form, which torch.compile makes into one kernel too.
    if not can_bypass((source,)):
        return _in_pytorch(source, rows, cols, layout)
    converted: torch.Tensor = _PLANNER.run((source,), None, (rows, cols, layout))
    return converted


def converted(
    steps: Steps, source: torch.Tensor, rows: int, cols: int, layout: str
) -> torch.Tensor:
    """Returns scratch that will hold `source` in `layout`. Both are uint8, with a leading axis."""
    conversion = _Conversion(source, rows, cols, layout)
    target = steps.scratch(*_describe(conversion)[0])
    _add_steps(steps, conversion, target)
    return target


def _describe(given: _Conversion) -> list[Result]:
    source, rows, cols, layout = given
    each = (blocked_size(rows, cols),) if layout == "blocked" else (rows, cols)
    return [Result((len(source), *each), torch.uint8)]


def _add_steps(steps: Steps, given: _Conversion, target: torch.Tensor) -> None:
    if target.numel() == 0:
        return
    if not KERNEL.is_usable(steps.device):
        steps.in_torch(lambda out, *args: out.copy_(_in_pytorch(*args)), target, *given)
        return
    to_blocked = given.layout == "blocked"
    linear, blocked = (given.source, target) if to_blocked else (target, given.source)
    blocked = packed(steps, blocked)
    args = Args(
        address_of(linear), *linear.stride(), address_of(blocked), *linear.shape, to_blocked
    )
    steps.launch(KERNEL, args)


def packed(steps: Steps, blocked: torch.Tensor) -> torch.Tensor:
    """Returns blocked scales that are contiguous and aligned, through a copy if need be."""
    is_packed = blocked.is_contiguous() and has_aligned_rows(blocked, 16)
    return blocked if is_packed else steps.copied(blocked)


def _in_pytorch(source: torch.Tensor, rows: int, cols: int, layout: str) -> torch.Tensor:
    batch, (down, across) = source.shape[0], tile_counts(rows, cols)
    if layout == "linear":
        padded = source.reshape(batch, down, across, 32, 4, 4).transpose(2, 4)
        return padded.reshape(batch, down * 128, across * 4)[:, :rows, :cols].contiguous()
    padded = source.new_zeros(batch, down * 128, across * 4)
    padded[:, :rows, :cols] = source
    tiles = padded.reshape(batch, down, 4, 32, across, 4).transpose(2, 4)
    return tiles.reshape(batch, blocked_size(rows, cols))


_PLANNER = Planner(_Conversion, _describe, _add_steps)
