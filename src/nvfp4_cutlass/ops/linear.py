"""A layer's product as one operator, so that quantizing its input costs no second lookup."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ..dispatch.selection import Choice, can_be_built
from ..formats import quantize
from ..formats.dtypes import HALF_DTYPES, KERNEL_DTYPES, activation_dtypes, kind_of
from ..formats.matrix import Matrix, narrowed, per_row
from ..formats.tensor import NVFP4Tensor, check_multiplier
from ..kernels.base.call import Call
from ..kernels.elementwise import gate_and_quantize
from ..runtime.device import gpu_of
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
    input_scale: torch.Tensor | None  # one, or one for each row; without it, each row's is fitted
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
        check_multiplier("input_scale", given.input_scale, x.shape[:-1], x.device)
    shape = (*arguments.check(x, weight, given.bias).lead, weight.shape[-2])
    return [Result(shape, arguments.check_out(None, given.out_dtype, x, shape))]


def _add_steps(steps: Steps, given: Linear, out: torch.Tensor) -> None:
    def add_quantizing(steps: Steps, call: Call, backend: str, config: str | None) -> None:
        x = call.a.data
        if given.input_scale is None:
            a = gate_and_quantize.by_rows(steps, x, layout=given.layout)
        else:
            scale = per_row(narrowed(steps, given.input_scale), given.input.shape[:-1])
            scale = steps.reshaped(scale, x.shape[:-1])
            if _add_rounding(steps, call, scale):
                return
            a = _quantized(steps, x, scale, given.layout)
        product.add_call(steps, replace(call, a=a), backend, config)

    add = add_quantizing if given.quantizes and given.input.shape[-1] else product.add_call
    product.add_steps(steps, _as_product(given), out, add)


def _add_rounding(steps: Steps, call: Call, scale: torch.Tensor) -> bool:
    """A product that quantizes its own input. False, with nothing added, if there is none."""
    x, gpu = call.a.data, gpu_of(steps.device)
    if gpu is None or x.dtype not in HALF_DTYPES:
        return False
    call = replace(call, a=Matrix(x, global_scale=scale, is_unrounded=True))
    backend, chosen = product.chosen_for(steps, call, "auto", None)
    config = backend.rounding_config(call, chosen, gpu)
    if config is None or not can_be_built(
        Choice(backend.name, config.name), call.problem, steps.device
    ):
        return False
    backend.add_steps(steps, call, config)
    return True


def _quantized(steps: Steps, x: torch.Tensor, scale: torch.Tensor, layout: str) -> Matrix:
    operands = quantize.Operands(x, scale, None, layout)
    data, scales, fitted = (steps.scratch(*part) for part in quantize.describe(operands))
    quantize.add_steps(steps, operands, data, scales, fitted)
    return Matrix(data, scales, layout, scale)


LINEAR = Operator("linear", Linear, _describe, _add_steps)
backward.register(LINEAR, _as_product, "input")
