"""Registers the operators' gradients, which never reach the weights."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..formats.tensor import NVFP4Tensor
from ..runtime.operator import LIBRARY, Operator
from ..runtime.planner import Table
from .product import Product


def register(operator: Operator[Table], as_product: Callable[[Table], Product], a: str) -> None:
    """Registers a product's gradients. `a` is the table's name for the activations."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        p = as_product(operator.from_schema(inputs))
        ctx.save_for_backward(p.b, p.b_scales, p.b_global_scale, p.alpha)
        ctx.host_alpha, ctx.is_gemv, ctx.layout = p.host_alpha, p.is_gemv, p.b_layout
        ctx.a_shape, ctx.a_dtype = p.a.shape, p.a.dtype
        if p.bias is not None:
            ctx.bias_shape, ctx.bias_dtype = p.bias.shape, p.bias.dtype

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rules = {a: _to_activations, "bias": _to_bias, "residual": lambda _, grad: grad}
        names = _needed(operator, ctx, [name for name in rules if name in operator.parameters])
        return tuple(rules[name](ctx, grad) if name else None for name in names)

    torch.library.register_autograd(operator.registered, backward, setup_context=save, lib=LIBRARY)


def register_recomputed(
    operator: Operator[Table],
    gradients: Callable[[Table, torch.Tensor], dict[str, torch.Tensor]],
    reached: Sequence[str],
) -> None:
    """Registers gradients that are recomputed from all the operands, for those in `reached`."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in inputs]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        names = _needed(operator, ctx, reached)
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        found = gradients(
            operator.from_schema(tuple(o if t is None else t for t, o in pairs)), grad
        )
        return tuple(found[name] if name else None for name in names)

    torch.library.register_autograd(operator.registered, backward, setup_context=save, lib=LIBRARY)


def register_opaque(
    operator: Operator[Table],
    gradients: Callable[[Table, torch.Tensor], list[torch.Tensor]],
    reached: Sequence[str],
) -> None:
    """Registers gradients that choose their steps by size, and so are hidden from a tracer."""

    def like(args: tuple[Any, ...]) -> list[torch.Tensor | None]:
        tensors = (getattr(operator.from_schema(args), name) for name in reached)
        return [t if t is not None and t.is_floating_point() else None for t in tensors]

    def real(grad: torch.Tensor, *args: Any) -> list[torch.Tensor]:
        with torch.no_grad(), torch.autocast(grad.device.type, enabled=False):
            pairs = zip(like(args), gradients(operator.from_schema(args), grad), strict=True)
        return [grad.new_empty(0) if t is None else g.to(t.dtype).contiguous() for t, g in pairs]

    def fake(grad: torch.Tensor, *args: Any) -> list[torch.Tensor]:
        return [grad.new_empty(0) if t is None else t.new_empty(t.shape) for t in like(args)]

    name = LIBRARY.define(
        f"{operator.name}_backward(Tensor grad, {operator.signature}) -> Tensor[]"
    )
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nvfp4_cutlass::{name}", fake, lib=LIBRARY)
    hidden = getattr(torch.ops.nvfp4_cutlass, name)

    def by_name(operands: Table, grad: torch.Tensor) -> dict[str, torch.Tensor]:
        args = [getattr(operands, field) for field in operator.parameters]
        return dict(zip(reached, hidden(grad, *args), strict=True))

    register_recomputed(operator, by_name, reached)


def _needed(operator: Operator[Table], ctx: Any, reached: Collection[str]) -> list[str | None]:
    """Returns for each input its name if it needs a gradient, or else None."""
    pairs = zip(operator.parameters, ctx.needs_input_grad, strict=False)  # torch drops defaults
    names = [name if need else None for name, need in pairs]
    if others := [name for name in names if name and name not in reached]:
        raise RuntimeError(
            f"{operator.name}'s gradients reach only {', '.join(reached)}; detach {others[0]}"
        )
    return names


def decoded(
    weights: NVFP4Tensor, multiplier: float | torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Decodes the weights with every multiplier applied before rounding, or fp16 could overflow."""
    if isinstance(weights.global_scale, torch.Tensor):
        multiplier = multiplier * weights.global_scale.float()
    return NVFP4Tensor(weights.data, weights.scales, multiplier, weights.layout).dequantize(dtype)


def _to_activations(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    data, scales, global_scale, alpha = ctx.saved_tensors
    multiplier = ctx.host_alpha if alpha is None else ctx.host_alpha * alpha.reshape(()).float()
    weights = decoded(NVFP4Tensor(data, scales, global_scale, ctx.layout), multiplier, ctx.a_dtype)
    rows = grad.to(ctx.a_dtype)
    full = (rows.unsqueeze(-2) @ weights).squeeze(-2) if ctx.is_gemv else rows @ weights
    return full.sum_to_size(ctx.a_shape)


def _to_bias(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
    shape = ctx.bias_shape
    aligned = shape if ctx.is_gemv or len(shape) == 1 else (*shape[:-1], 1, shape[-1])
    return grad.float().sum_to_size(aligned).reshape(shape).to(ctx.bias_dtype)
