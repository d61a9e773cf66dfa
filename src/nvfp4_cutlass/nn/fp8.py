"""FP8Linear: 8-bit in memory, and decoded a piece at a time by plain PyTorch."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import PerformanceWarning
from ..formats.dtypes import kind_of
from ..formats.fp8 import FP8Tensor
from .holder import WeightHolder

_PIECE_VALUES = 1 << 23


class FP8Linear(torch.nn.Linear, WeightHolder):  # type: ignore[misc]
    """x @ weight.T + bias, with a frozen weight. The input is never quantized.

    `input_scale` is the checkpoint's, kept only so that saving loses nothing.
    """

    def __init__(
        self,
        weight: FP8Tensor,
        bias: torch.nn.Parameter | None = None,
        input_scale: torch.Tensor | None = None,
    ) -> None:
        WeightHolder.__init__(self, weight)  # Linear's would allocate a dense weight
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", bias)
        self.register_buffer("input_scale", input_scale)
        announce(weight.device)

    reset_parameters = WeightHolder.reset_parameters

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(input, torch.Tensor) or not input.is_floating_point():
            raise TypeError(f"input must be a float tensor, got {kind_of(input)}")
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"input must have shape [..., {self.in_features}], got {list(input.shape)}"
            )
        return fp8_linear(
            input, self._buffers["weight_fp8"], self._buffers["weight_scale"], self.bias
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        announce(self.weight.device)
        return self


def announce(device: torch.device) -> None:
    """Called as a layer is placed, since a warning in a call would break a compiled graph."""
    if device.type == "cuda":
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "FP8 layers have no kernel: plain PyTorch decodes their weights for every call, which "
        "does more work than a 16-bit layer",
        PerformanceWarning,
        stacklevel=3,
    )


def fp8_linear(
    x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    bias = None if bias is None else bias.to(x.dtype)
    result: torch.Tensor = _Product.apply(x, data, scale, bias)
    return result


def _pieces(weight: FP8Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    n, k = weight.shape
    step = max(1, _PIECE_VALUES // max(1, k))
    for start in range(0, n, step):
        stop = min(n, start + step)
        part = weight if n <= step else weight.rows(torch.arange(start, stop, device=weight.device))
        yield slice(start, stop), part.dequantize(dtype)


class _Product(torch.autograd.Function):
    """Decodes again for the gradient. Autograd would keep every layer's decoded weight."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        data: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(data, scale)
        out = x.new_empty(*x.shape[:-1], len(data))
        for rows, values in _pieces(FP8Tensor(data, scale), x.dtype):
            own_bias = None if bias is None else bias[rows]
            out[..., rows] = torch.nn.functional.linear(x, values, own_bias)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weight = FP8Tensor(*ctx.saved_tensors)
        to_x = grad.new_zeros(*grad.shape[:-1], weight.shape[1], dtype=torch.float32)
        for rows, values in _pieces(weight, grad.dtype):
            to_x += grad[..., rows] @ values
        to_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[3] else None
        return to_x.to(grad.dtype), None, None, to_bias
