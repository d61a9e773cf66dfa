"""Applies an expert layer's activation as a step of its own, and takes gradients through it.

Where torch has a kernel for the curve, it is used in the products' own type, as in a 16-bit model.
The general formulas take several times as many passes over the values.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from ..kernels.activation import from_options

Options = tuple[str, float, float]  # These are what kernels.activation.as_options returns.
_Function = Callable[..., torch.Tensor]
_CURVES: dict[str, tuple[_Function, _Function]] = {
    "silu": (torch.nn.functional.silu, torch.ops.aten.silu_backward),
    "gelu": (torch.nn.functional.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(torch.nn.functional.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def activated(options: Options, *products: torch.Tensor) -> torch.Tensor:
    """Returns the activation of the gate's product and up's, or of up's alone."""
    if options[0] not in _CURVES:
        return from_options(*options)(*[each.float() for each in products]).to(products[0].dtype)
    value = _CURVES[options[0]][0](products[0])
    return value * products[1] if len(products) > 1 else value


def gradients(
    options: Options, products: Sequence[torch.Tensor], grad: torch.Tensor
) -> list[torch.Tensor]:
    """Returns the gradient of each product, given that of the activation's result."""
    if options[0] not in _CURVES:
        slopes = from_options(*options).slopes(*[each.float() for each in products])
        return [(grad * slope).to(grad.dtype) for slope in slopes if slope is not None]
    curve, through_curve = _CURVES[options[0]]
    if len(products) == 1:
        return [through_curve(grad, products[0])]
    gate, up = products
    return [through_curve(grad * up, gate), grad * curve(gate)]
