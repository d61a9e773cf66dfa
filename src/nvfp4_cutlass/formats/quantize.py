"""Quantizes floats to NVFP4. The "max" method has a CUDA kernel; "search" is plain PyTorch."""

import math
from ctypes import c_float, c_void_p
from dataclasses import replace
from typing import NamedTuple

import torch

from ..runtime.kernel import Kernel, Queue, Struct, struct_fields
from ..runtime.operator import Operator
from ..runtime.placeholders import address_of
from ..runtime.plan import Result
from ..runtime.steps import Steps
from . import codes, scaling
from .dtypes import FLOAT_TYPES, KERNEL_DTYPES, kind_of
from .matrix import Matrix, Operand, batched_shape, in_kernel_dtype, per_row, pieces, scale_shape
from .scale_layout import check_layout, padded_extent, to_blocked
from .tensor import LARGEST_K, GlobalScale, NVFP4Tensor, check_multiplier


class Args(Struct):
    cpp_name = "quantize::Args"
    _fields_ = (
        ("x", Operand),
        ("codes", c_void_p),
        ("maxima", c_void_p),
        ("fitted", c_void_p),
        *struct_fields("type batch rows blocks padded_rows padded_blocks"),
        ("host_scale", c_float),
        ("queue", Queue),
    )


KERNEL = Kernel("quantize", "elementwise/quantize.cuh", "quantize::run", Args)
_MAXIMA = 128  # kMaxima in the kernel


def quantize(
    x: torch.Tensor,
    global_scale: GlobalScale = None,
    *,
    layout: str = "linear",
    method: str = "max",
    importance: torch.Tensor | None = None,
) -> NVFP4Tensor:
    """Quantizes fp16, bf16 or fp32 values [..., K] in blocks of 16 along K.

    A block that holds NaN or infinity gets a NaN scale. The result carries no gradient.

    Args:
        global_scale: by default max|x| / (6 x 448), or / (6 x 256) for the search.
        method: "max" scales each block by its largest value. "search" takes the best of nine
            scales around that one; it is for weights, since it is many times slower.
        importance: [K], the weight of each input channel's squared error in the search.
    """
    check_layout(layout)
    scaling.check_method(method)
    if not isinstance(x, torch.Tensor) or x.dtype not in KERNEL_DTYPES:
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
    if importance is not None:
        _check_importance(importance, x, method)
    if method == "search":
        return _searched(x.detach(), global_scale, importance).to_layout(layout)
    array = global_scale.detach() if isinstance(global_scale, torch.Tensor) else None
    number = global_scale if isinstance(global_scale, float) else None
    data, bits, fitted = _QUANTIZE.call((x.detach(), array), number, (layout,))
    scales = bits.view(torch.float8_e4m3fn)
    return NVFP4Tensor(data, scales, fitted if global_scale is None else global_scale, layout)


def _check_importance(importance: object, x: torch.Tensor, method: str) -> None:
    if method != "search":
        raise ValueError(f"importance needs method='search', got method={method!r}")
    if not isinstance(importance, torch.Tensor) or not importance.is_floating_point():
        raise TypeError(f"importance must be a float tensor, got {kind_of(importance)}")
    if importance.shape != x.shape[-1:] or importance.device != x.device:
        raise ValueError(
            f"importance must have shape [{x.shape[-1]}] and be on {x.device}, got "
            f"{list(importance.shape)} on {importance.device}"
        )
    # Looking would wait for a GPU, so there such a value gives NaN scales.
    if x.device.type == "cpu" and not _is_usable(importance):
        raise ValueError("importance must be finite and not negative")


def _is_usable(importance: torch.Tensor) -> torch.Tensor:
    return (importance.isfinite() & (importance >= 0)).all()


def _searched(
    x: torch.Tensor, global_scale: GlobalScale, importance: torch.Tensor | None
) -> NVFP4Tensor:
    if global_scale is None:
        global_scale = scaling.global_scale_for(scaling.largest_of(x), "search")
    *lead, k = x.shape
    data, bits = (x.new_empty(*lead, k // n, dtype=torch.uint8) for n in (2, codes.BLOCK))
    if x.numel():
        multiplier = (
            global_scale.detach().float()
            if isinstance(global_scale, torch.Tensor)
            else x.new_full((), global_scale, dtype=torch.float32)
        )
        if importance is not None:
            multiplier = torch.where(_is_usable(importance), multiplier, torch.nan)
            importance = importance.detach().double()
            importance = (importance / importance.max()).nan_to_num().float().view(-1, codes.BLOCK)
        multiplier = per_row(multiplier, lead).reshape(-1, 1)
        step = max(1, scaling.piece_values(x.device) // k)
        rows = (x.reshape(-1, k), multiplier, data.view(-1, k // 2), bits.view(len(multiplier), -1))
        for values, scale, own_data, own_bits in zip(*(r.split(step) for r in rows), strict=True):
            blocks = values.float().unflatten(-1, (-1, codes.BLOCK))
            own_bits.copy_(scaling.searched_scales(blocks, scale, importance))
            own_data.copy_(scaling.encode_blocks(blocks, own_bits, scale))
    return NVFP4Tensor(data, bits.view(torch.float8_e4m3fn), global_scale)


class Operands(NamedTuple):
    x: torch.Tensor
    global_scale: torch.Tensor | None
    host_scale: float | None
    layout: str


def describe(given: Operands) -> list[Result]:
    """Describes the codes, the scales, and the fitted global scale, which is empty if given."""
    *lead, k = given.x.shape
    scales = (*lead, k // codes.BLOCK)
    if given.layout == "blocked":
        scales = (*lead[:-1], *scale_shape(batched_shape(given.x)[1], k, "blocked"))
    fits = given.global_scale is None and given.host_scale is None
    return [
        Result((*lead, k // 2), torch.uint8),
        Result(scales, torch.uint8),
        Result(() if fits else (0,), torch.float32),
    ]


def add_steps(
    steps: Steps, given: Operands, data: torch.Tensor, bits: torch.Tensor, fitted: torch.Tensor
) -> None:
    x, global_scale = given.x, given.global_scale
    if x.numel() == 0:
        steps.in_torch(torch.Tensor.fill_, fitted, 1.0)
        return
    batch, rows, k = batched_shape(x)
    if global_scale is not None:
        by_row = per_row(in_kernel_dtype(steps, global_scale), x.shape[:-1])
        global_scale = steps.reshaped(by_row, (batch, rows))
    scales = bits.view(batch, *scale_shape(rows, k, given.layout))
    # The kernel takes the floats and the scales that it will write as one operand.
    floats = Matrix.of_floats(steps.reshaped(x, (batch, rows, k)), global_scale)
    values = replace(floats, scales=scales, layout=given.layout)
    if KERNEL.is_usable(steps.device):
        _launch(steps, values, given.host_scale, data, fitted)
    else:
        steps.in_torch(_run_pytorch, values, given.host_scale, data, fitted)


_QUANTIZE = Operator("quantize", Operands, describe, add_steps, result_count=3)


def _launch(
    steps: Steps, values: Matrix, number: float | None, data: torch.Tensor, fitted: torch.Tensor
) -> None:
    batch, rows, _ = values.data.shape
    assert values.layout is not None
    padded_rows, padded_blocks = padded_extent(rows, values.blocks, values.layout)
    readable = values.aligned(steps, "values to quantize").data
    args = Args(
        x=replace(values, data=readable).operand(),
        codes=address_of(data),
        type=FLOAT_TYPES[readable.dtype].code,
        batch=batch,
        rows=rows,
        blocks=values.blocks,
        padded_rows=padded_rows,
        padded_blocks=padded_blocks,
        host_scale=1.0 if number is None else number,
    )
    if fitted.numel():
        args.maxima = address_of(steps.scratch((_MAXIMA,), torch.int32))
        args.fitted = address_of(fitted)
    steps.launch(KERNEL, args)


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
        multiplier = fitted.copy_(scaling.global_scale_for(scaling.largest_of(x)))
    multiplier = multiplier.expand(batch * rows, 1)
    bits = x.new_empty(batch * rows, k // codes.BLOCK, dtype=torch.uint8)
    for _, piece in pieces(1, batch * rows, k, codes.PIECE_VALUES):
        blocks, scale = x[piece].float().unflatten(-1, (-1, codes.BLOCK)), multiplier[piece]
        bits[piece] = scaling.max_scales(blocks, scale)
        data.view(batch * rows, -1)[piece] = scaling.encode_blocks(blocks, bits[piece], scale)
    bits = bits.view(batch, rows, -1)
    assert values.scales is not None
    values.scales.copy_(to_blocked(bits) if values.layout == "blocked" else bits)
