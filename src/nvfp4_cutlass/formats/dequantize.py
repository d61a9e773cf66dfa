"""Decodes NVFP4 to floats, with a CUDA kernel or in plain PyTorch."""

from ctypes import c_float, c_void_p
from dataclasses import replace
from typing import NamedTuple

import torch

from ..runtime.kernel import Kernel, Queue, Struct, struct_fields
from ..runtime.operator import Operator
from ..runtime.placeholders import address_of
from ..runtime.plan import Result
from ..runtime.planner import Bytes
from ..runtime.steps import Steps
from . import codes
from .dtypes import FLOAT_TYPES
from .matrix import Matrix, Operand, batched_shape, in_kernel_dtype, per_row, pieces, scale_shape


class Args(Struct):
    cpp_name = "dequantize::Args"
    _fields_ = (
        ("x", Operand),
        ("out", c_void_p),
        *struct_fields("type batch rows words"),
        ("host_scale", c_float),
        ("queue", Queue),
    )


KERNEL = Kernel("dequantize", "elementwise/dequantize.cuh", "dequantize::run", Args)


def decode(steps: Steps, matrix: Matrix, values: torch.Tensor, host_scale: float = 1.0) -> None:
    """Fills contiguous [L, rows, K] values. `host_scale` applies if there is no global scale."""
    if values.dtype not in FLOAT_TYPES or not KERNEL.is_usable(steps.device):
        steps.in_torch(_decode_in_pytorch, matrix, values, host_scale)
        return
    if matrix.global_scale is not None:
        matrix = replace(matrix, global_scale=in_kernel_dtype(steps, matrix.global_scale))
    args = Args(
        x=matrix.aligned(steps, "codes").operand(),
        out=address_of(values),
        type=FLOAT_TYPES[values.dtype].code,
        batch=values.shape[0],
        rows=values.shape[1],
        words=matrix.data.shape[2] // 4,
        host_scale=host_scale,
    )
    steps.launch(KERNEL, args)


def decoded(steps: Steps, matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """Returns code x scale as floats. The global scale is left for an epilogue to apply exactly."""
    if matrix.format != "nvfp4":
        return matrix
    values = steps.scratch((*matrix.data.shape[:2], matrix.k), dtype)
    decode(steps, replace(matrix, global_scale=None), values)
    return Matrix.of_floats(values, matrix.global_scale)


def _decode_in_pytorch(matrix: Matrix, values: torch.Tensor, host_scale: float) -> None:
    exact = torch.promote_types(values.dtype, torch.float32)
    batch, rows, k = values.shape
    for piece in pieces(batch, rows, k, codes.PIECE_VALUES):
        part = matrix.part(*piece)
        scale = host_scale if part.global_scale is None else part.global_scale[..., None].to(exact)
        values[piece] = codes.decode(part.data, part.linear_scales()).to(exact) * scale


class Operands(NamedTuple):
    data: Bytes
    scales: Bytes
    global_scale: torch.Tensor | None
    host_scale: float
    layout: str
    dtype: torch.dtype


def _describe(given: Operands) -> list[Result]:
    return [Result((*given.data.shape[:-1], given.data.shape[-1] * 2), given.dtype)]


def _add_steps(steps: Steps, given: Operands, values: torch.Tensor) -> None:
    if values.numel() == 0:
        return
    batch, rows, k = batched_shape(values)
    global_scale = given.global_scale
    if global_scale is not None:
        global_scale = steps.reshaped(per_row(global_scale, values.shape[:-1]), (batch, rows))
    matrix = Matrix(
        "nvfp4",
        steps.reshaped(given.data.view(torch.uint8), (batch, rows, k // 2)),
        steps.reshaped(
            given.scales.view(torch.uint8), (batch, *scale_shape(rows, k, given.layout))
        ),
        given.layout,
        global_scale,
    )
    decode(steps, matrix, values.view(batch, rows, k), given.host_scale)


DEQUANTIZE = Operator("dequantize", Operands, _describe, _add_steps)
