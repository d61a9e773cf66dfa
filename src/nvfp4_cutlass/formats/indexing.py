"""Checks and completes the key that an NVFP4Tensor is indexed with."""

from typing import Any

import torch

from .dtypes import kind_of


def row_keys(key: object, shape: torch.Size) -> tuple[int | slice, ...]:
    """Returns an int or a slice for each axis before K."""
    keys: list[Any] = list(key) if isinstance(key, tuple) else [key]
    for position, each in enumerate(keys):
        if isinstance(each, (bool, torch.Tensor)) or not (
            each is ... or isinstance(each, slice) or hasattr(each, "__index__")
        ):
            raise TypeError(f"an NVFP4Tensor's indices must be ints or slices, got {kind_of(each)}")
        if hasattr(each, "__index__"):
            keys[position] = each.__index__()
    if ... not in keys:
        keys.append(...)
    at = keys.index(...)
    if keys.count(...) > 1 or len(keys) - 1 > len(shape):
        raise IndexError(f"too many indices for an NVFP4Tensor of shape {list(shape)}: {key!r}")
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + 1)
    along_k = keys.pop()
    if not isinstance(along_k, slice) or along_k.indices(shape[-1]) != (0, shape[-1], 1):
        raise ValueError(
            f"an NVFP4Tensor is indexed by batches and rows, but not along K; got {key!r}"
        )
    return tuple(keys)
