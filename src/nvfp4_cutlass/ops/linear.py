"""A layer's product as one operator, so that quantizing its input costs no second lookup."""

from typing import NamedTuple

import torch

from ..formats import quantize
from ..formats.dtypes import KERNEL_DTYPES, activation_dtypes, kind_of
from ..formats.tensor import NVFP4Tensor, check_multiplier
from ..runtime.operator import Operator
from ..runtime.plan import Result
from ..runtime.planner import Bytes
from ..runtime.steps import Steps
from . import arguments, backward, product
from .product import Product


class Linear(NamedTuple):
    input: torch.Tensor
    weight: Bytes
    weight_scales: Bytes
    weight_global_scale: torch.Tensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None
    layout: str
    quantizes: bool
    out_dtype: torch.dtype | None


def _as_product(given: Linear) -> Product:
    """Of the unrounded input. Rounding has no useful derivative, so gradients pass it by."""
    weight = (given.weight, given.weight_scales, given.weight_global_scale)
    return Product(given.input, None, None, *weight, bias=given.bias, b_layout=given.layout)


def check_features(x: torch.Tensor, count: int) -> None:
    if x.ndim == 0 or x.shape[-1] != count:
        raise ValueError(f"input must have shape [..., {count}], got {list(x.shape)}")


def _describe(given: Linear) -> list[Result]:
    x = given.input
    check_features(x, given.weight.shape[-1] * 2)
    if x.dtype not in (KERNEL_DTYPES if given.quantizes else activation_dtypes(x.device)):
        raise TypeError(
            "input must be a float16 or bfloat16 tensor (on the CPU, or with NVFP4 activations, "
            f"float32 too); got {kind_of(x)}"
        )
    if x.device != given.weight.device:
        raise ValueError(f"input is on {x.device}, but the layer is on {given.weight.device}")
    weight = NVFP4Tensor(given.weight, given.weight_scales, given.weight_global_scale, given.layout)
    if given.input_scale is not None:
        check_multiplier("input_scale", given.input_scale, (), x.device)
    shape = (*arguments.check(x, weight, given.bias).lead, weight.shape[-2])
    return [Result(shape, arguments.check_out(None, given.out_dtype, x, shape))]


def _add_steps(steps: Steps, given: Linear, out: torch.Tensor) -> None:
    p, x = _as_product(given), given.input
    if given.quantizes:
        # As one matrix, so that blocked scales need no reformatting.
        tokens = x.shape[:-1].numel()
        rows = steps.reshaped(x, (tokens, x.shape[-1]))
        operands = quantize.Operands(rows, given.input_scale, None, given.layout)
        data, scales, fitted = (steps.scratch(*part) for part in quantize.describe(operands))
        quantize.add_steps(steps, operands, data, scales, fitted)
        scale = fitted if given.input_scale is None else given.input_scale
        p = p._replace(a=data, a_scales=scales, a_global_scale=scale, a_layout=given.layout)
        out = out.view(tokens, out.shape[-1])
    product.add_steps(steps, p, out)


LINEAR = Operator("linear", Linear, _describe, _add_steps)
backward.register(LINEAR, _as_product, "input")
