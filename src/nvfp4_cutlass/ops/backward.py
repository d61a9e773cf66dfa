"""The gradients of a product: to its float activations and to its bias."""

from collections.abc import Callable
from typing import Any

import torch

from ..formats.tensor import NVFP4Tensor
from ..runtime.operator import LIBRARY, Operator
from ..runtime.planner import Table
from .product import Product


def register(operator: Operator[Table], as_product: Callable[[Table], Product], a: str) -> None:
    """`a` is the table's name for the activations."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        p = as_product(operator.from_schema(inputs))
        ctx.save_for_backward(p.b, p.b_scales, p.b_global_scale, p.alpha)
        ctx.host_alpha, ctx.is_gemv, ctx.layout = p.host_alpha, p.is_gemv, p.b_layout
        ctx.a_shape, ctx.a_dtype = p.a.shape, p.a.dtype
        if p.bias is not None:
            ctx.bias_shape, ctx.bias_dtype = p.bias.shape, p.bias.dtype

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rules = {a: _to_activations, "bias": _to_bias}
        needed = list(zip(operator.parameters, ctx.needs_input_grad, strict=True))
        if any(need and name not in rules for name, need in needed):
            raise RuntimeError(
                "gradients reach only float activations and the bias; detach alpha and the scales"
            )
        return tuple(rules[name](ctx, grad) if need else None for name, need in needed)

    torch.library.register_autograd(operator.registered, backward, setup_context=save, lib=LIBRARY)


def _to_activations(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    data, scales, global_scale, alpha = ctx.saved_tensors
    # Every multiplier goes in before the rounding: without them, fp16 could overflow.
    multiplier = ctx.host_alpha
    if global_scale is not None:
        multiplier = multiplier * global_scale.float()
    if alpha is not None:
        multiplier = multiplier * alpha.reshape(()).float()
    weights = NVFP4Tensor(data, scales, multiplier, ctx.layout).dequantize(ctx.a_dtype)
    rows = grad.to(ctx.a_dtype)
    full = (rows.unsqueeze(-2) @ weights).squeeze(-2) if ctx.is_gemv else rows @ weights
    return full.sum_to_size(ctx.a_shape)


def _to_bias(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    shape = ctx.bias_shape
    aligned = shape if ctx.is_gemv or len(shape) == 1 else (*shape[:-1], 1, shape[-1])
    return grad.float().sum_to_size(aligned).reshape(shape).to(ctx.bias_dtype)
