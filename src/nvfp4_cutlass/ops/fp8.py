"""The product of an FP8 layer. The input is never quantized."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..formats.dtypes import kind_of
from ..formats.fp8 import FP8Tensor
from ..kernels.hopper import sm90_fp8
from ..runtime.device import gpu_of
from ..runtime.operator import LIBRARY, Operator
from ..runtime.plan import Result
from ..runtime.planner import Bytes
from ..runtime.steps import Steps
from ..runtime.torch_private import may_autocast
from . import weights
from .linear import check_features

_PIECE_VALUES = 1 << 23


def fp8_linear(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    config: str | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, for the parts of an FP8Tensor of shape [N, K]."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        raise TypeError(f"input must be a float tensor, got {kind_of(x)}")
    if may_autocast() and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    result: torch.Tensor = _FP8_LINEAR.call((x, data, scale, bias), None, (config,))
    return result


class Fp8Linear(NamedTuple):
    input: torch.Tensor
    weight: Bytes
    weight_scale: torch.Tensor
    bias: torch.Tensor | None
    config: str | None


def _describe(p: Fp8Linear) -> list[Result]:
    n, k = p.weight.shape
    check_features(p.input, k)
    if p.weight_scale.dtype != torch.float32:
        raise TypeError(f"weight_scale must be float32, got {kind_of(p.weight_scale)}")
    FP8Tensor(p.weight, p.weight_scale).check_shapes()
    weights.check_floats("bias", p.bias, "[N]", (n,))
    return [Result((*p.input.shape[:-1], n), p.input.dtype)]


def _add_steps(steps: Steps, p: Fp8Linear, out: torch.Tensor) -> None:
    (n, k), tokens, gpu = p.weight.shape, p.input.shape[:-1].numel(), gpu_of(steps.device)
    weights.check_counts(M=tokens, N=n)
    if out.numel() == 0:
        return
    x, weight = steps.reshaped(p.input, (tokens, k)), FP8Tensor(p.weight, p.weight_scale)
    operands = (x, weight, p.bias, out.view(tokens, n))
    if gpu and k:
        if reason := sm90_fp8.refusal(weight, x.dtype, gpu):
            steps.warn(f"plain PyTorch decodes FP8 weights on every call, because {reason}")
        elif sm90_fp8.add_steps(steps, *operands, gpu, p.config):
            return
    steps.in_torch(_compute_in_pytorch, *operands)


def _pieces(weight: FP8Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    n, k = weight.shape
    step = max(1, _PIECE_VALUES // max(1, k))
    for start in range(0, n, step):
        stop = min(n, start + step)
        part = weight if n <= step else weight.rows(torch.arange(start, stop, device=weight.device))
        yield slice(start, stop), part.dequantize(dtype)


def _compute_in_pytorch(
    x: torch.Tensor, weight: FP8Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    for rows, values in _pieces(weight, x.dtype):
        own_bias = None if bias is None else bias[rows].to(x.dtype)
        out[:, rows] = torch.nn.functional.linear(x, values, own_bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    p = _FP8_LINEAR.from_schema(inputs)
    ctx.save_for_backward(p.weight, p.weight_scale)
    ctx.bias_dtype = None if p.bias is None else p.bias.dtype


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Decodes again, rather than keep every layer's decoded weight."""
    weight, to_bias = FP8Tensor(*ctx.saved_tensors), None
    to_x = grad.new_zeros(*grad.shape[:-1], weight.shape[1], dtype=torch.float32)
    for rows, values in _pieces(weight, grad.dtype):
        to_x += grad[..., rows] @ values
    if ctx.bias_dtype is not None:
        to_bias = grad.float().sum_to_size(grad.shape[-1]).to(ctx.bias_dtype)
    return to_x.to(grad.dtype), None, None, to_bias, None


_FP8_LINEAR = Operator("fp8_linear", Fp8Linear, _describe, _add_steps)
torch.library.register_autograd(_FP8_LINEAR.registered, _backward, setup_context=_save, lib=LIBRARY)
