"""The product of a layer that quantizes its input too."""

from typing import Any

import torch

from ..formats.quantize import quantize
from ..formats.tensor import NVFP4Tensor
from ..functional import gemm
from .weight import LayerWeight


def multiply(
    x: torch.Tensor,
    input_scale: torch.Tensor | None,
    weight: LayerWeight,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    # As one matrix, so that blocked scales need no reformatting.
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    if torch.is_grad_enabled() and x.requires_grad:
        parts = (weight.data, weight.scales, weight.global_scale)
        result: torch.Tensor = _StraightThrough.apply(rows, bias, input_scale, out_dtype, *parts)
    else:
        result = _product(rows, input_scale, weight, bias, out_dtype)
    return result.view(*x.shape[:-1], result.shape[-1])


def _product(
    rows: torch.Tensor,
    input_scale: torch.Tensor | None,
    weight: NVFP4Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    quantized = quantize(rows, input_scale, layout=weight.layout)
    return gemm(quantized, weight, bias=bias, out_dtype=out_dtype)


class _StraightThrough(torch.autograd.Function):
    """Rounding has no useful derivative, so gradients pass it as if it were not there."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        bias: torch.Tensor | None,
        input_scale: torch.Tensor | None,
        out_dtype: torch.dtype,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor,
    ) -> torch.Tensor:
        ctx.save_for_backward(data, scales, global_scale)
        ctx.dtype, ctx.has_bias = rows.dtype, bias is not None
        weight = LayerWeight(data, scales, global_scale, rows.dtype)
        return _product(rows, input_scale, weight, bias, out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        data, scales, global_scale = ctx.saved_tensors
        values = LayerWeight(data, scales, global_scale, ctx.dtype).dequantize(ctx.dtype)
        bias_grad = grad.float().sum(0) if ctx.has_bias else None
        return grad.to(ctx.dtype) @ values, bias_grad, None, None, None, None, None
