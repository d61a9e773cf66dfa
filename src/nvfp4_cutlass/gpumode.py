"""The interface of GPU MODE's NVFP4 GEMM and GEMV tasks."""

from collections.abc import Sequence

import torch

from .formats.codes import BLOCK_BYTES
from .formats.dtypes import kind_of
from .formats.scale_layout import tile_counts
from .formats.tensor import NVFP4Tensor
from .ops.gemm import gemm

__all__ = ["custom_kernel"]

_NAMES = ("a", "b", "sfa", "sfb", "sfa_permuted", "sfb_permuted", "c")


def custom_kernel(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """Fills and returns c, given (a, b, sfa, sfb, sfa_permuted, sfb_permuted, c).

    The batch is every tensor's last dimension: a is [M, K/2, L], b is [N, K/2, L] and c is
    [M, N, L]. If c is [M, 1, L], only row 0 of b counts. The permuted scales are the ones read,
    so sfa and sfb may be on the CPU.
    """
    if len(data) != len(_NAMES):
        raise ValueError(f"data must be ({', '.join(_NAMES)}), got {len(data)} items")
    a, b, _, _, sfa_permuted, sfb_permuted, c = data
    for name, tensor in (("a", a), ("b", b), ("c", c)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {kind_of(tensor)}")
        if tensor.ndim != 3:
            raise ValueError(f"{name} must have shape [rows, cols, L], got {list(tensor.shape)}")
    m, n, batch = a.shape[0], b.shape[0], a.shape[2]
    is_gemv = c.shape[1] == 1 and n >= 1
    if b.shape[1:] != a.shape[1:]:
        raise ValueError(f"b must have shape [N, {a.shape[1]}, {batch}], got {list(b.shape)}")
    if c.shape != (m, 1 if is_gemv else n, batch):
        raise ValueError(
            f"c must have shape {[m, n, batch]} or {[m, 1, batch]}, got {list(c.shape)}"
        )

    left = _operand("sfa_permuted", a, sfa_permuted, m)
    right = _operand("sfb_permuted", b, sfb_permuted, c.shape[1])
    if is_gemv:
        gemm(right, left, out=c.permute(2, 1, 0))
    else:
        gemm(left, right, out=c.permute(2, 0, 1))
    return c


def _operand(name: str, data: torch.Tensor, permuted: torch.Tensor, rows: int) -> NVFP4Tensor:
    """The first `rows` rows, as views."""
    down, across = tile_counts(data.shape[0], data.shape[1] // BLOCK_BYTES)
    expected = (32, 4, down, 4, across, data.shape[2])
    if not isinstance(permuted, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {kind_of(permuted)}")
    if permuted.shape != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, got {list(permuted.shape)}")
    codes, scales = data.permute(2, 0, 1), permuted.permute(5, 2, 4, 0, 1, 3)
    if rows < data.shape[0]:
        codes, scales = codes[:, :rows], scales[:, : tile_counts(rows, 0)[0]]
    if not scales.is_contiguous():  # only a view if the bytes are in the blocked order
        scales = scales.flatten(1)
    return NVFP4Tensor(codes, scales, layout="blocked")
