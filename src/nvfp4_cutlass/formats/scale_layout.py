"""Conversions between the linear and the blocked layout of block scales."""

import math
from collections.abc import Callable

import torch

from .. import registration
from ..gpu import Kernel, allocator

LAYOUTS = ("linear", "blocked")
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)
KERNEL = Kernel(
    "scale_layout", "scale_layout.cuh", "scale_layout::Args", "scale_layout::run", "P3qP4q"
)


def check_layout(layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be 'linear' or 'blocked', got {layout!r}")


def check_scale_dtype(name: str, scales: object) -> None:
    if not isinstance(scales, torch.Tensor) or scales.dtype not in SCALE_DTYPES:
        given = scales.dtype if isinstance(scales, torch.Tensor) else type(scales).__name__
        raise TypeError(f"{name} must be a float8_e4m3fn or uint8 tensor, got {given}")


def tile_counts(rows: int, cols: int) -> tuple[int, int]:
    return (rows + 127) // 128, (cols + 3) // 4


def blocked_size(rows: int, cols: int) -> int:
    down, across = tile_counts(rows, cols)
    return down * across * 512


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Linear scales [..., rows, cols] as blocked ones [..., padded bytes], the padding zeroed."""
    check_scale_dtype("scales", scales)
    if scales.ndim < 2:
        raise ValueError(f"scales must have shape [..., rows, cols], got {list(scales.shape)}")
    *lead, rows, cols = scales.shape
    batch, size = math.prod(lead), blocked_size(rows, cols)
    linear = scales.view(torch.uint8).reshape(batch, rows, cols)
    if launch := _launcher(linear):
        blocked = linear.new_empty(batch, size)
        launch(linear.data_ptr(), *linear.stride(), blocked.data_ptr(), *linear.shape, True)
    else:
        down, across = tile_counts(rows, cols)
        padded = linear.new_zeros(batch, down * 128, across * 4)
        padded[:, :rows, :cols] = linear
        blocked = padded.reshape(batch, down, 4, 32, across, 4).transpose(2, 4)
    return blocked.reshape(*lead, size).view(scales.dtype)


def bind_to_blocked(like: torch.Tensor) -> Callable[[int], torch.Tensor]:
    """to_blocked for the address of GPU scales with the geometry of `like`, [batch, rows, cols]."""
    strides, shape, launch = like.stride(), like.shape, KERNEL.on(like.device)
    new_blocked = allocator((shape[0], blocked_size(shape[1], shape[2])), torch.uint8, like.device)

    def reformat(address: int) -> torch.Tensor:
        blocked = new_blocked()
        launch(address, *strides, blocked.data_ptr(), *shape, True)
        return blocked

    return reformat


def from_blocked(blocked: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Blocked scales as linear ones [..., rows, cols].

    `blocked` is [..., padded bytes], or any shape whose last dimensions hold that many bytes. A
    flat run of several matrices gives [batch, rows, cols].
    """
    check_scale_dtype("blocked", blocked)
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
    batch = math.prod(lead)
    source = blocked.view(torch.uint8).reshape(batch, size)
    if launch := _launcher(source):
        if not source.is_contiguous() or source.data_ptr() % 16:
            source = source.clone(memory_format=torch.contiguous_format)
        linear = source.new_empty(batch, rows, cols)
        launch(linear.data_ptr(), *linear.stride(), source.data_ptr(), *linear.shape, False)
    else:
        down, across = tile_counts(rows, cols)
        padded = source.reshape(batch, down, across, 32, 4, 4).transpose(2, 4)
        linear = padded.reshape(batch, down * 128, across * 4)[:, :rows, :cols].contiguous()
    return linear.view(*lead, rows, cols).view(blocked.dtype)


def _leading_shape(blocked: torch.Tensor, size: int) -> tuple[int, ...] | None:
    for start in range(blocked.ndim - 1, -1, -1):
        if math.prod(blocked.shape[start:]) == size:
            return tuple(blocked.shape[:start])
    return (blocked.numel() // size,) if size and blocked.numel() % size == 0 else None


def _launcher(scales: torch.Tensor) -> Callable[..., None] | None:
    # A tracer gets the PyTorch form, which torch.compile makes into one kernel too.
    if not registration.can_bypass((scales,)) or scales.numel() == 0:
        return None
    return KERNEL.if_usable(scales.device)
