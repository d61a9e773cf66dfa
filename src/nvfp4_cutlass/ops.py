"""gemm and gemv as one torch.library operator, for tracing and for autograd."""

from typing import Any

import torch

from . import arguments, dispatch, registration
from .formats.tensor import NVFP4Tensor

_A, _BIAS, _TENSOR_COUNT = 0, 6, 8
_BYTE_SLOTS = (0, 1, 3, 4)  # codes and block scales


def _unpack(args: tuple[Any, ...]) -> tuple[dispatch.Tensors, float, dispatch.Options]:
    tensors = (*args[: dispatch.OUT], None, *args[dispatch.OUT : _TENSOR_COUNT])
    return tensors, args[_TENSOR_COUNT], args[_TENSOR_COUNT + 1 :]


def _run(*args: Any) -> torch.Tensor:
    return dispatch.multiply(*_unpack(args))


def _fake(*args: Any) -> torch.Tensor:
    tensors, _, options = _unpack(args)
    a, b = dispatch.operands_of(tensors, options)
    geometry = arguments.check(options[0], a, b, args[_BIAS], 1.0, None, options[3])
    return b.data.new_empty((*geometry.lead, b.shape[-2]), dtype=geometry.out_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, _, _, b, b_scales, b_global_scale, bias, alpha, host_alpha, is_gemv, _, layout = inputs[:12]
    ctx.save_for_backward(b, b_scales, b_global_scale, alpha)
    ctx.host_alpha, ctx.is_gemv, ctx.layout = host_alpha, is_gemv, layout
    ctx.a_shape, ctx.a_dtype = a.shape, a.dtype
    ctx.bias_shape, ctx.bias_dtype = (None, None) if bias is None else (bias.shape, bias.dtype)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if any(need for slot, need in enumerate(needed) if slot not in (_A, _BIAS)):
        raise RuntimeError(
            "gradients reach only float activations and the bias; detach alpha and the scales"
        )
    data, scales, global_scale, alpha = ctx.saved_tensors
    grads: list[torch.Tensor | None] = [None] * len(needed)
    if needed[_A]:
        # Every multiplier goes in before the rounding: without them, fp16 could overflow.
        multiplier = ctx.host_alpha
        for factor in (global_scale, alpha):
            if factor is not None:
                multiplier = (
                    multiplier * (factor.reshape(()) if factor is alpha else factor).float()
                )
        weights = NVFP4Tensor(data, scales, multiplier, ctx.layout).dequantize(ctx.a_dtype)
        rows = grad.to(ctx.a_dtype)
        full = (rows.unsqueeze(-2) @ weights).squeeze(-2) if ctx.is_gemv else rows @ weights
        grads[_A] = full.sum_to_size(ctx.a_shape)
    if needed[_BIAS]:
        shape = ctx.bias_shape
        aligned = shape if ctx.is_gemv or len(shape) == 1 else (*shape[:-1], 1, shape[-1])
        grads[_BIAS] = grad.float().sum_to_size(aligned).reshape(shape).to(ctx.bias_dtype)
    return tuple(grads)


_OPERATOR = registration.define(
    "gemm(Tensor a, Tensor? a_scales, Tensor? a_global_scale, Tensor b, Tensor b_scales, "
    "Tensor? b_global_scale, Tensor? bias, Tensor? alpha, float host_alpha, bool is_gemv, "
    "str a_layout, str b_layout, ScalarType out_dtype, str backend, str? config) -> Tensor",
    _run,
    _fake,
)
torch.library.register_autograd(_OPERATOR, _backward, setup_context=_save, lib=registration.LIBRARY)


def multiply(
    tensors: dispatch.Tensors, host_alpha: float, options: dispatch.Options
) -> torch.Tensor:
    """As dispatch.multiply, for checked arguments with a definite out_dtype."""
    out = tensors[dispatch.OUT]
    # Few of torch's tracing tools know the float4 and float8 dtypes.
    inputs = [
        tensor.view(torch.uint8)
        if slot in _BYTE_SLOTS and tensor is not None and tensor.element_size() == 1
        else tensor
        for slot, tensor in enumerate(tensors)
        if slot != dispatch.OUT
    ]
    result: torch.Tensor = _OPERATOR(*inputs, host_alpha, *options)
    return result if out is None else out.copy_(result)
