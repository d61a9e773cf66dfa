"""The interface of GPU MODE's NVFP4 tasks: GEMM, GEMV, dual GEMM and group GEMM."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .formats.codes import BLOCK_BYTES
from .formats.dtypes import kind_of
from .formats.scale_layout import tile_counts
from .formats.tensor import NVFP4Tensor
from .ops.gated import gated_gemm
from .ops.gemm import gemm

__all__ = ["custom_kernel"]


def custom_kernel(data: Sequence[Any]) -> Any:
    """Fills and returns c, or for groups the list of them. The length of `data` tells the task.

    GEMM, GEMV: (a, b, sfa, sfb, sfa_permuted, sfb_permuted, c)
    Dual: (a, b1, b2, sfa, sfb1, sfb2, sfa_permuted, sfb1_permuted, sfb2_permuted, c), which gives
        silu(a @ b1.T) * (a @ b2.T)
    Group: lists of (a, b, c), of (sfa, sfb), of (sfa_permuted, sfb_permuted) and of (m, n, k, l)

    The batch is every tensor's last dimension: a is [M, K/2, L], b is [N, K/2, L] and c is
    [M, N, L]. If c is [M, 1, L], only row 0 of b counts. The permuted scales are the ones read,
    so the others may be on the CPU.
    """
    if len(data) == 4:
        return _group(*data)
    if len(data) == 7:
        a, b, _, _, sfa_permuted, sfb_permuted, c = data
        _product(a, b, sfa_permuted, sfb_permuted, c)()
    elif len(data) == 10:
        a, b1, b2, _, _, _, sfa_permuted, sfb1_permuted, sfb2_permuted, c = data
        left, gate = _operands(a, b1, sfa_permuted, sfb1_permuted, c, "b1")
        up = _operands(a, b2, sfa_permuted, sfb2_permuted, c, "b2")[1]
        for batch in range(c.shape[2]):
            gated_gemm(left[batch], gate[batch], up[batch], out=c[..., batch])
    else:
        raise ValueError(
            "data must have 7 items for the GEMM and GEMV tasks, 10 for the dual task or 4 for "
            f"the group task; got {len(data)}"
        )
    return c


def _group(
    tensors: Sequence[Any], _: object, scales: Sequence[Any], sizes: Sequence[Any]
) -> list[torch.Tensor]:
    """Computes each group as its own product, since groups differ in N and K and lie anywhere."""
    lists = {"(a, b, c)": (tensors, 3), "permuted scales": (scales, 2), "(m, n, k, l)": (sizes, 4)}
    for name, (groups, length) in lists.items():
        if not isinstance(groups, Sequence) or not all(
            isinstance(group, Sequence) and len(group) == length for group in groups
        ):
            raise TypeError(f"the list of {name} must hold tuples of {length}")
        if len(groups) != len(tensors):
            raise ValueError(f"there are {len(tensors)} groups, but {len(groups)} of {name}")
    products = []
    for index, ((a, b, c), own, given) in enumerate(zip(tensors, scales, sizes, strict=True)):
        try:
            products.append(_product(a, b, own[0], own[1], c))
            if tuple(given) != (found := (*c.shape[:2], a.shape[1] * 2, c.shape[2])):
                raise ValueError(f"(m, n, k, l) is {tuple(given)}, but the tensors have {found}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"in group {index}, {error}") from None
    for multiply in products:
        multiply()
    return [c for _, _, c in tensors]


def _product(
    a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor, c: torch.Tensor
) -> Callable[[], object]:
    left, right = _operands(a, b, sfa, sfb, c, "b")
    if c.shape[1] == 1:
        return lambda: gemm(right, left, out=c.permute(2, 1, 0))
    return lambda: gemm(left, right, out=c.permute(2, 0, 1))


def _operands(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    c: torch.Tensor,
    b_name: str,
) -> tuple[NVFP4Tensor, NVFP4Tensor]:
    for name, tensor in (("a", a), (b_name, b), ("c", c)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, got {kind_of(tensor)}")
        if tensor.ndim != 3:
            raise ValueError(f"{name} must have shape [rows, cols, L], got {list(tensor.shape)}")
    m, n, batch = a.shape[0], b.shape[0], a.shape[2]
    is_gemv = c.shape[1] == 1 and n >= 1
    if b.shape[1:] != a.shape[1:]:
        raise ValueError(
            f"{b_name} must have shape [N, {a.shape[1]}, {batch}], got {list(b.shape)}"
        )
    if c.shape != (m, 1 if is_gemv else n, batch):
        raise ValueError(
            f"c must have shape {[m, n, batch]} or {[m, 1, batch]}, got {list(c.shape)}"
        )
    return _operand("sfa_permuted", a, sfa, m), _operand(f"sf{b_name}_permuted", b, sfb, c.shape[1])


def _operand(name: str, data: torch.Tensor, permuted: torch.Tensor, rows: int) -> NVFP4Tensor:
    """Returns views of an operand's first `rows` rows as an NVFP4Tensor."""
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
