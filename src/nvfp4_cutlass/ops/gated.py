"""gated_gemm."""

from typing import Any, NamedTuple

import torch

from ..formats.tensor import NVFP4Tensor
from ..kernels import activation as activations
from ..kernels.activation import ClampedSwiGLU
from ..kernels.call import Call, Epilogue
from ..runtime.operator import Operator
from ..runtime.plan import Result
from ..runtime.planner import Bytes, Constant
from ..runtime.steps import Steps
from . import arguments, backward, product, weights
from .arguments import Activations
from .folding import Folding
from .gemm import gemm


def gated_gemm(
    a: Activations,
    gate: NVFP4Tensor,
    up: NVFP4Tensor,
    *,
    activation: str | ClampedSwiGLU = "silu",
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
    config: str | None = None,
) -> torch.Tensor:
    """activation(a @ gate.mT + gate_bias) * (a @ up.mT + up_bias), in float32 with one rounding.

    `a` is [..., K], and `gate` and `up` are [N, K]. They may be separate tensors, the halves of
    one, or its even and odd rows. `activation` is "silu", "gelu", "gelu_tanh", "relu2" or a
    ClampedSwiGLU. The other keywords are gemm's.
    """
    *a_parts, a_number, a_layout = arguments.parts_of_activations(a)
    *gate_parts, gate_number, gate_layout = weights.parts_of("gate", gate)
    *up_parts, up_number, up_layout = weights.parts_of("up", up)
    result: torch.Tensor = _GATED.call(
        (*a_parts, *gate_parts, *up_parts, gate_bias, up_bias, out),
        None,
        (
            *(a_number * gate_number, a_number * up_number, a_layout, gate_layout, up_layout),
            *activations.as_options(activation),
            *(out_dtype, backend, config),
        ),
    )
    return result


class Gated(NamedTuple):
    a: Bytes
    a_scales: Bytes | None
    a_global_scale: torch.Tensor | None
    gate: Bytes
    gate_scales: Bytes
    gate_global_scale: torch.Tensor | None
    up: Bytes
    up_scales: Bytes
    up_global_scale: torch.Tensor | None
    gate_bias: torch.Tensor | None
    up_bias: torch.Tensor | None
    out: torch.Tensor | None
    gate_number: Constant
    up_number: Constant
    a_layout: str
    gate_layout: str
    up_layout: str
    activation: str
    activation_alpha: Constant
    activation_limit: Constant
    out_dtype: torch.dtype | None
    backend: str
    config: str | None


def _operands(p: Gated) -> tuple[Activations, NVFP4Tensor, NVFP4Tensor]:
    return (
        arguments.activations_of(p.a, p.a_scales, p.a_global_scale, p.a_layout),
        NVFP4Tensor(p.gate, p.gate_scales, p.gate_global_scale, p.gate_layout),
        NVFP4Tensor(p.up, p.up_scales, p.up_global_scale, p.up_layout),
    )


def _describe(p: Gated) -> list[Result]:
    a, gate, up = _operands(p)
    arguments.check_activations("a", a)
    if gate.ndim != 2:
        raise ValueError(f"gate must have shape [N, K], got {list(gate.shape)}")
    weights.check_shape("up", up.shape, "[N, K]", tuple(gate.shape))
    arguments.check_operands("a", a, "gate", gate)
    for name, bias in (("gate_bias", p.gate_bias), ("up_bias", p.up_bias)):
        weights.check_floats(name, bias, "[N]", (gate.shape[0],))
    shape = (*a.shape[:-1], gate.shape[0])
    return [Result(shape, arguments.check_out(p.out, p.out_dtype, a, shape))]


def _add_steps(steps: Steps, p: Gated, out: torch.Tensor) -> None:
    a, gate, up = _operands(p)
    folding = Folding(steps, arguments.check(a, gate, None))
    if not product.has_work(p.backend, p.config, folding.m, out.shape[-1], 1):
        return
    first = weights.projection(steps, gate, p.gate_bias, p.gate_number)
    second = weights.projection(steps, up, p.up_bias, p.up_number)
    activation = activations.from_options(p.activation, p.activation_alpha, p.activation_limit)
    epilogue = Epilogue(first.bias, gate=second, activation=activation)
    with folding.output(out) as folded:
        call = Call(folding.tokens(a), first.weights, folded, epilogue, first.host_alpha)
        product.add_call(steps, call, p.backend, p.config)


def _gradients(p: Gated, grad: torch.Tensor) -> dict[str, torch.Tensor]:
    """Computes both products again, rather than keep them."""
    a, gate, up = _operands(p)
    sides = ((gate, p.gate_bias, p.gate_number), (up, p.up_bias, p.up_number))
    products = [gemm(a, w, bias=bias, alpha=n, out_dtype=torch.float32) for w, bias, n in sides]
    activation = activations.from_options(p.activation, p.activation_alpha, p.activation_limit)
    slopes: Any = activation.slopes(*products)
    grads = {}
    for name, (w, bias, number), slope in zip(("gate", "up"), sides, slopes, strict=True):
        to_product = grad * slope
        if bias is not None:
            grads[f"{name}_bias"] = to_product.sum_to_size(bias.shape).to(bias.dtype)
        if p.a_scales is None:
            to_a = to_product.to(p.a.dtype) @ backward.decoded(w, number, p.a.dtype)
            grads["a"] = grads["a"] + to_a if "a" in grads else to_a
    return grads


_GATED = Operator("gated_gemm", Gated, _describe, _add_steps)
backward.register_recomputed(_GATED, _gradients, ("a", "gate_bias", "up_bias"))
