"""Calls are planned on placeholders: tensors with the real ones' geometry, and no memory.

A placeholder is a meta tensor in one imaginary address space, where each buffer of a call has a
range of its own. So any view of it still tells which buffer it lies in, and where, and a plan can
later put real addresses in place of imaginary ones, as a linker does.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .memory import strides_of

# This stands for the one number that may change between the calls that share a plan, such as alpha.
NUMBER = math.nan
# A plan serves only addresses with the same remainder.
ALIGNMENT = 16
_BUFFER_BYTES = 2**40


def placeholder(
    buffer: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, address: int = 0
) -> torch.Tensor:
    space = torch.empty(2**62 // dtype.itemsize, dtype=dtype, device="meta")
    start = (buffer + 1) * _BUFFER_BYTES + address % ALIGNMENT
    return space.as_strided(shape, strides, start // dtype.itemsize)


def address_of(view: torch.Tensor | None) -> int:
    if view is None:
        return 0
    address = int(view.storage_offset()) * view.element_size()
    assert address >= _BUFFER_BYTES, "not a view of a placeholder: Steps must make every copy"
    return address


def locate(address: int) -> tuple[int, int]:
    """Returns the buffer that an imaginary address lies in, and the byte offset within it."""
    buffer, offset = divmod(address, _BUFFER_BYTES)
    return buffer - 1, offset


def has_aligned_rows(view: torch.Tensor, alignment: int) -> bool:
    """Returns whether each row is contiguous, and starts at a multiple of `alignment` bytes."""
    assert ALIGNMENT % alignment == 0
    *outer, inner = strides_of(view)
    starts = [address_of(view), *(step * view.element_size() for step in outer)]
    return inner == (view.shape[-1] > 1) and all(start % alignment == 0 for start in starts)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuilds plain tuples and dataclasses, with `function` applied to all else."""
    if type(value) is tuple:
        return tuple(map_leaves(function, item) for item in value)
    if dataclasses.is_dataclass(value):
        return type(value)(*map_leaves(function, tuple(vars(value).values())))  # type: ignore[misc]
    return function(value)


def tensors_in(value: object) -> list[torch.Tensor]:
    leaves: list[object] = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
