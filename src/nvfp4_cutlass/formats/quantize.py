"""Floats to NVFP4 by the rule of NVIDIA's ModelOpt, as a CUDA kernel and in plain PyTorch."""

import math
from collections.abc import Callable

import torch

from .. import registration
from ..gpu import Kernel
from . import codes
from .matrix import FLOAT_TYPES, OPERAND_FIELDS, Matrix, address_of, narrowed, pieces
from .scale_layout import blocked_size, check_layout, tile_counts, to_blocked
from .tensor import (
    LARGEST_K,
    GlobalScale,
    NVFP4Tensor,
    batched_shape,
    check_multiplier,
    kind_of,
    per_row,
)

INPUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
KERNEL = Kernel(
    "quantize", "quantize.cuh", "quantize::Args", "quantize::run", OPERAND_FIELDS + "PPP6if"
)
_MAXIMA = 128  # kMaxima in the kernel


def quantize(
    x: torch.Tensor, global_scale: GlobalScale = None, *, layout: str = "linear"
) -> NVFP4Tensor:
    """Quantizes fp16, bf16 or fp32 values [..., K] in blocks of 16 along K.

    The default `global_scale` is max|x| / (6 x 448), so that nothing saturates. A block that
    holds NaN or infinity gets a NaN scale. The result carries no gradient.
    """
    check_layout(layout)
    if not isinstance(x, torch.Tensor) or x.dtype not in INPUT_DTYPES:
        raise TypeError(f"x must be a float16, bfloat16 or float32 tensor, got {kind_of(x)}")
    if x.ndim == 0 or x.shape[-1] % codes.BLOCK or x.shape[-1] > LARGEST_K:
        raise ValueError(
            f"x must have shape [..., K] with K a multiple of 16, at most {LARGEST_K}; "
            f"got {list(x.shape)}"
        )
    if global_scale is not None:
        global_scale = check_multiplier("global_scale", global_scale, x.shape[:-1], x.device)
    if isinstance(global_scale, float) and not 0 < global_scale < math.inf:
        raise ValueError(f"global_scale must be positive and finite, got {global_scale}")
    array = global_scale.detach() if isinstance(global_scale, torch.Tensor) else None
    number = global_scale if isinstance(global_scale, float) else None
    run = _quantize if registration.can_bypass((x.detach(), array)) else _OPERATOR
    data, bits, fitted = run(x.detach(), array, number, layout)
    scales = bits.view(torch.float8_e4m3fn)
    return NVFP4Tensor(data, scales, fitted if global_scale is None else global_scale, layout)


def _allocate(
    x: torch.Tensor, array: torch.Tensor | None, number: float | None, layout: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Data, the scales' bits, and the fitted global scale, which is empty if one is given."""
    *lead, k = x.shape
    scale_shape = [*lead, k // codes.BLOCK]
    if layout == "blocked":
        scale_shape[-2:] = [blocked_size(batched_shape(x)[1], k // codes.BLOCK)]
    return (
        x.new_empty(*lead, k // 2, dtype=torch.uint8),
        x.new_empty(scale_shape, dtype=torch.uint8),
        x.new_empty(() if array is None and number is None else (0,), dtype=torch.float32),
    )


def _quantize(
    x: torch.Tensor, array: torch.Tensor | None, number: float | None, layout: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    data, bits, fitted = _allocate(x, array, number, layout)
    if x.numel() == 0:
        return data, bits, fitted.fill_(1.0)
    batch, rows, k = batched_shape(x)
    values = Matrix(
        x.reshape(batch, rows, k),
        bits.view(batch, -1) if layout == "blocked" else bits.view(batch, rows, -1),
        None if array is None else per_row(narrowed(array), x.shape[:-1]).reshape(batch, rows),
    )
    if launch := KERNEL.if_usable(x.device):
        _run_kernel(launch, values, number, data, fitted)
    else:
        _run_pytorch(values, number, data, fitted)
    return data, bits, fitted


_OPERATOR = registration.define(
    "quantize(Tensor x, Tensor? global_scale, float? host_scale, str layout)"
    " -> (Tensor, Tensor, Tensor)",
    _quantize,
    _allocate,
)


def _run_kernel(
    launch: Callable[..., None],
    values: Matrix,
    number: float | None,
    data: torch.Tensor,
    fitted: torch.Tensor,
) -> None:
    batch, rows, k = values.data.shape
    extent = (rows, k // codes.BLOCK)
    down, across = tile_counts(*extent)
    padded = (down * 128, across * 4) if values.is_blocked else extent
    readable = Matrix(values.data).aligned("values to quantize").data
    maxima = fitted.new_empty(_MAXIMA) if fitted.numel() else None
    launch(
        *Matrix(readable, values.scales, values.global_scale).fields(),
        data.data_ptr(),
        address_of(maxima),
        fitted.data_ptr() if fitted.numel() else 0,
        FLOAT_TYPES[readable.dtype],
        batch,
        *extent,
        *padded,
        number or 1.0,
    )


def _run_pytorch(
    values: Matrix, number: float | None, data: torch.Tensor, fitted: torch.Tensor
) -> None:
    batch, rows, k = values.data.shape
    x = values.data.reshape(batch * rows, k)
    if values.global_scale is not None:
        multiplier = values.global_scale.float().reshape(-1, 1)
    elif number is not None:
        multiplier = x.new_full((1, 1), number, dtype=torch.float32)
    else:
        multiplier = fitted.copy_(_fitting_global_scale(x))
    multiplier = multiplier.expand(batch * rows, 1)
    bits = x.new_empty(batch * rows, k // codes.BLOCK, dtype=torch.uint8)
    for _, piece in pieces(1, batch * rows, k, codes.PIECE_VALUES):
        data.view(batch * rows, -1)[piece], bits[piece] = _encode_rows(x[piece], multiplier[piece])
    bits = bits.view(batch, rows, -1)
    assert values.scales is not None
    values.scales.copy_(to_blocked(bits) if values.is_blocked else bits)


def _fitting_global_scale(x: torch.Tensor) -> torch.Tensor:
    low, high = torch.aminmax(x)
    largest = torch.maximum(-low, high).float()
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    scale = largest / torch.full_like(largest, codes.LARGEST_CODE * codes.LARGEST_SCALE)
    return torch.where(scale == 0, 1.0, scale)


def _encode_rows(x: torch.Tensor, multiplier: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.float().reshape(x.shape[0], -1, codes.BLOCK)
    largest = blocks.abs().amax(dim=-1)
    wanted = largest / (codes.LARGEST_CODE * multiplier)
    wanted = torch.where(wanted == 0, 1.0, wanted.clamp(codes.SMALLEST_SCALE, codes.LARGEST_SCALE))
    usable = largest.isfinite() & multiplier.isfinite() & (multiplier > 0)
    scales = torch.where(usable, wanted, torch.nan).to(torch.float8_e4m3fn)
    steps = scales.float() * multiplier
    return codes.encode((blocks / steps.unsqueeze(-1)).flatten(-2)), scales.view(torch.uint8)
