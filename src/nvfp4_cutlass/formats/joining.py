"""Joins several NVFP4Tensors into one, exactly."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from .dtypes import kind_of
from .tensor import NVFP4Tensor


def cat(tensors: Iterable[NVFP4Tensor]) -> NVFP4Tensor:
    """Joins tensors along their rows. Each keeps its global scale; the layout is the first's."""
    parts = _checked(tensors)
    if parts[0].ndim < 2:
        raise ValueError(f"tensors must have shape [..., rows, K], got {list(parts[0].shape)}")
    if len({(part.shape[:-2], part.shape[-1]) for part in parts}) > 1:
        shapes = [list(part.shape) for part in parts]
        raise ValueError(f"tensors must differ only in their rows, got shapes {shapes}")
    scales = [s.expand(p.shape[:-1]) for p, s in zip(parts, _global_scales(parts), strict=True)]
    return _joined(parts, functools.partial(torch.cat, dim=-2), torch.cat(scales, -1))


def stack(tensors: Iterable[NVFP4Tensor]) -> NVFP4Tensor:
    """Joins tensors along a new first dimension. Each keeps its global scale, as in cat."""
    parts = _checked(tensors)
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"tensors must have one shape, got {[list(p.shape) for p in parts]}")
    return _joined(parts, torch.stack, torch.stack(torch.broadcast_tensors(*_global_scales(parts))))


def _checked(tensors: Iterable[NVFP4Tensor]) -> list[NVFP4Tensor]:
    if isinstance(tensors, NVFP4Tensor) or not isinstance(tensors, Iterable):
        raise TypeError(f"tensors must be a list of NVFP4Tensor, got {kind_of(tensors)}")
    parts = list(tensors)
    if not parts:
        raise ValueError("tensors must not be empty")
    for part in parts:
        if not isinstance(part, NVFP4Tensor):
            raise TypeError(f"tensors must all be NVFP4Tensor, got {kind_of(part)}")
        if part.device != parts[0].device:
            raise ValueError(
                f"tensors must be on one device, got {parts[0].device} and {part.device}"
            )
    return parts


def _global_scales(parts: Sequence[NVFP4Tensor]) -> list[torch.Tensor]:
    """Returns the parts' global scales in one type, each with an axis for every axis before K."""
    given = [1.0 if part.global_scale is None else part.global_scale for part in parts]
    dtypes = (scale.dtype for scale in given if isinstance(scale, torch.Tensor))
    dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
    scales = (torch.as_tensor(scale, dtype=dtype, device=parts[0].device) for scale in given)
    return [s.reshape((1,) * (parts[0].ndim - 1)) if s.numel() == 1 else s for s in scales]


def _joined(
    parts: Sequence[NVFP4Tensor], join: Callable[..., torch.Tensor], scale: torch.Tensor
) -> NVFP4Tensor:
    first = parts[0]
    data = join([part.data.view(torch.uint8) for part in parts])
    bits = join([part.to_layout("linear").scales.view(torch.uint8) for part in parts])
    joined = NVFP4Tensor(data.view(first.data.dtype), bits.view(first.scales.dtype), scale)
    return joined.to_layout(first.layout)
