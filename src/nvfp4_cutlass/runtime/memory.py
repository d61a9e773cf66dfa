"""Works out where a tensor's elements lie, and whether they overlap another's."""

import math
from collections.abc import Sequence

import numpy
import torch


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    sizes = [max(1, size) for size in shape]
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def strides_of(tensor: torch.Tensor) -> list[int]:
    """Returns the strides, with 0 for each axis of size 1, where torch allows any stride."""
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def span(tensor: torch.Tensor) -> int:
    """Returns the bytes from the first element to just past the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Returns whether elements may share memory. It also flags some rare, harmless strides."""
    reach = 0
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and step <= reach:
            return tensor.numel() > 0
        reach += (size - 1) * step
    return False


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors share any byte. Two column slices of one buffer do not."""
    start, other = first.data_ptr(), second.data_ptr()
    if max(start, other) >= min(start + span(first), other + span(second)):
        return False
    return bool(numpy.shares_memory(_Geometry(first), _Geometry(second)))


class _Geometry:
    """Shows numpy a tensor's addresses, which it reasons about but never reads."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "shape": tuple(tensor.shape),
            "strides": tuple(step * tensor.element_size() for step in tensor.stride()),
            "typestr": f"|V{tensor.element_size()}",
        }
