"""Swaps some of a model's operators, as it is traced, for equal ones that suit any batch size.

For the originals torch asks whether the batch is 1, and the answer would limit the trace.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .patterns import is_same_shape


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if input.ndim <= 2:
        return NotImplemented
    product = torch.nn.functional.linear(input.flatten(0, -2), weight, bias)
    return product.view(*input.shape[:-1], *product.shape[1:])


def _outer_product(a: Any, /, other: Any) -> Any:
    """Multiplies a column by a row in float32, as rotary does for its angles."""
    if min(a.ndim, other.ndim) < 2 or torch.is_autocast_enabled(a.device.type):
        return NotImplemented
    is_outer = is_same_shape((a.shape[-1], other.shape[-2]), (1, 1))
    return a * other if is_outer and a.dtype == other.dtype == torch.float32 else NotImplemented


def _with_columns(x: Any, columns: range, value: Any) -> Any:
    """Does what slice_scatter does, for which the compiler would ask whether the batch is 1."""
    if not columns:
        return x
    offsets = torch.arange(x.shape[-1], device=x.device) - columns.start
    sources = (offsets // columns.step).clamp(0, len(columns) - 1)
    return torch.where(sources * columns.step == offsets, value.index_select(-1, sources), x)


def _set_columns(x: Any, index: Any, value: Any) -> Any:
    """Runs x[..., start:stop:step] = value as a write of all of x."""
    match index:
        case (first, slice() as columns) if first is ... and isinstance(value, torch.Tensor):
            numbers = (x.shape[-1], columns.start, columns.stop, columns.step)
            is_fixed = all(isinstance(n, int | None) for n in numbers)
            if is_fixed and value.dtype == x.dtype and is_same_shape(value.shape, x[index].shape):
                x.copy_(_with_columns(x, range(x.shape[-1])[columns], value))
                return None
    return NotImplemented


def _reshape(x: Any, *sizes: Any, shape: Any = None) -> Any:
    """Returns a view if the first axis stays as it is, and a view of one row is possible."""
    shape = sizes[0] if sizes and isinstance(sizes[0], tuple | list) else shape or sizes
    are_fixed = all(isinstance(n, int) for n in (*shape[1:], *x.shape[1:], *x.stride()[1:]))
    if not (are_fixed and shape and is_same_shape(shape[:1], x.shape[:1])):
        return NotImplemented
    try:
        row = torch.empty_strided(x.shape[1:], x.stride()[1:], device="meta").view(shape[1:])
    except (RuntimeError, ValueError):
        return NotImplemented
    return x.view(x.shape[0], *row.shape)


_REWRITES: dict[Any, Any] = {
    torch.nn.functional.linear: _linear,
    torch.Tensor.matmul: _outer_product,
    torch.Tensor.__setitem__: _set_columns,
    torch.Tensor.reshape: _reshape,
}


class Rewrites(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        rewrite, kwargs = _REWRITES.get(function), kwargs or {}
        result = rewrite(*args, **kwargs) if rewrite else NotImplemented
        return function(*args, **kwargs) if result is NotImplemented else result
