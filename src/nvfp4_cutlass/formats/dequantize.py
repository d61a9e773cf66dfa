"""NVFP4 to floats, as a CUDA kernel and in plain PyTorch."""

import torch

from ..gpu import Kernel
from . import codes
from .matrix import FLOAT_TYPES, OPERAND_FIELDS, Matrix, narrowed, pieces

KERNEL = Kernel(
    "dequantize", "dequantize.cuh", "dequantize::Args", "dequantize::run", OPERAND_FIELDS + "P4if"
)


def decode_matrix(matrix: Matrix, dtype: torch.dtype, host_scale: float = 1.0) -> torch.Tensor:
    """[L, rows, K] values. `host_scale` stands in for a global scale that the matrix lacks."""
    batch, rows, _ = matrix.data.shape
    values = matrix.data.new_empty(batch, rows, matrix.k, dtype=dtype)
    if values.numel() == 0:
        return values
    if dtype != torch.float64 and (launch := KERNEL.if_usable(values.device)):
        global_scale = None if matrix.global_scale is None else narrowed(matrix.global_scale)
        matrix = Matrix(matrix.data, matrix.scales, global_scale).aligned("codes")
        sizes = (batch, rows, matrix.k // 8)
        launch(*matrix.fields(), values.data_ptr(), FLOAT_TYPES[dtype], *sizes, host_scale)
        return values
    exact = torch.promote_types(dtype, torch.float32)
    for piece in pieces(batch, rows, matrix.k, codes.PIECE_VALUES):
        part = matrix.part(*piece)
        scale = host_scale if part.global_scale is None else part.global_scale[..., None].to(exact)
        values[piece] = codes.decode(part.data, part.linear_scales()).to(exact) * scale
    return values
