"""A batch of matrices as kernels see it: the Operand of cpp/common/abi.h."""

import struct
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..errors import PerformanceWarning
from .scale_layout import blocked_size, from_blocked

# The values of FloatType.
FLOAT_TYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2}
# Each address is followed by its strides as bytes, so those can be packed once for many launches.
FLOATS_FIELDS = "P24s"
OPERAND_FIELDS = "P16sP24s" + FLOATS_FIELDS

ALL = slice(None)

_LARGEST_ROW_STRIDE = 2**38  # TMA takes 2^40 bytes
_LARGEST_SCALE_STRIDE = 2**32 // 128 - 1


@dataclass(frozen=True)
class Matrix:
    """Views of the caller's tensors. What the batches share has stride 0."""

    data: torch.Tensor  # floats [L, rows, K], or uint8 [L, rows, K/2]
    scales: torch.Tensor | None = None  # uint8: linear [L, rows, K/16], or blocked [L, bytes]
    global_scale: torch.Tensor | None = None  # [L, rows]

    @property
    def k(self) -> int:
        return self.data.shape[2] * (2 if self.data.dtype == torch.uint8 else 1)

    @property
    def is_blocked(self) -> bool:
        return self.scales is not None and self.scales.ndim == 2

    def linear_scales(self) -> torch.Tensor:
        assert self.scales is not None
        if not self.is_blocked:
            return self.scales
        return from_blocked(self.scales, self.data.shape[1], self.k // 16)

    def part(self, batches: slice, rows: slice) -> "Matrix":
        """Views. `rows` must start at a multiple of 128."""
        scales, span = self.scales, rows
        if self.is_blocked:
            start, stop, _ = rows.indices(self.data.shape[1])
            span = slice(blocked_size(start, self.k // 16), blocked_size(stop, self.k // 16))
        return Matrix(
            self.data[batches, rows],
            None if scales is None else scales[batches, span],
            None if self.global_scale is None else self.global_scale[batches, rows],
        )

    def addresses(self) -> list[int]:
        return [address_of(part) for part in (self.data, self.scales, self.global_scale)]

    def scale_strides(self) -> tuple[int, int, int, int, int]:
        """Bytes to the next batch, row, 32 rows, 128 rows and group of four scales."""
        if self.scales is None:
            return 0, 0, 0, 0, 0
        batch, row, *_ = strides_of(self.scales)
        if self.is_blocked:
            return batch, 16, 4, -(-self.k // 64) * 512, 512
        return batch, row, row * 32, row * 128, 4

    def packed_strides(self) -> tuple[bytes, bytes, bytes]:
        batch, row, _ = strides_of(self.data)
        size = self.data.element_size()
        return (
            struct.pack("2q", (row or self.data.shape[2]) * size, batch * size),
            struct.pack("q4I", *self.scale_strides()),
            packed_float_strides(self.global_scale),
        )

    def fields(self) -> list[int | bytes]:
        """The values of OPERAND_FIELDS."""
        pairs = zip(self.addresses(), self.packed_strides(), strict=True)
        return [field for pair in pairs for field in pair]

    def aligned(self, role: str, code_bytes: int = 8, scale_bytes: int = 1) -> "Matrix":
        """With a copy, and a warning, in place of each part whose rows a kernel cannot read."""
        if self.scales is None:
            return Matrix(_readable(self.data, 16, role), None, self.global_scale)
        return Matrix(
            _readable(self.data, code_bytes, role),
            _readable(self.scales, scale_bytes, f"scales of the {role}", _LARGEST_SCALE_STRIDE),
            self.global_scale,
        )


def pieces(batch: int, rows: int, width: int, values: int) -> Iterator[tuple[slice, slice]]:
    """Batches and rows of equal pieces with about `values` values at most, or else 128 rows."""
    bands = -(-rows // 128)
    count = -(-bands // max(1, values // (128 * max(1, width))))
    row_step = 128 * -(-bands // count)
    batch_step = max(1, values // (rows * max(1, width)))
    for first in range(0, batch, batch_step):
        for row in range(0, rows, row_step):
            yield slice(first, first + batch_step), slice(row, row + row_step)


def narrowed(floats: torch.Tensor) -> torch.Tensor:
    """In a type that kernels read. They work in float32, so this loses nothing."""
    return floats if floats.dtype in FLOAT_TYPES else floats.float()


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def strides_of(tensor: torch.Tensor) -> list[int]:
    """torch allows any stride for a size of 1; here it is 0."""
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def packed_float_strides(floats: torch.Tensor | None) -> bytes:
    if floats is None:
        return bytes(24)
    batch, row = strides_of(floats)
    return struct.pack("2qi4x", row, batch, FLOAT_TYPES[floats.dtype])


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """One batch, if all are the same memory."""
    return tensor[:1] if tensor.stride(0) == 0 else tensor


def _readable(
    tensor: torch.Tensor, alignment: int, role: str, largest_row_stride: int = _LARGEST_ROW_STRIDE
) -> torch.Tensor:
    *outer, inner = strides_of(tensor)
    offsets = [tensor.data_ptr(), *(step * tensor.element_size() for step in outer)]
    has_rows = tensor.ndim == 3 and tensor.shape[1] > 1
    if (
        inner == (tensor.shape[-1] > 1)
        and all(offset % alignment == 0 for offset in offsets)
        and (not has_rows or tensor.shape[2] <= outer[1] <= largest_row_stride)
    ):
        return tensor
    warnings.warn(
        f"the {role} are copied on every call, because their rows are not contiguous along K and "
        f"aligned to {alignment} bytes. Pass a contiguous copy to avoid that.",
        PerformanceWarning,
        stacklevel=2,
    )
    return without_repeats(tensor).clone(memory_format=torch.contiguous_format).expand(tensor.shape)
