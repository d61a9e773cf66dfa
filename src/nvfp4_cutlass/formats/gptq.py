"""GPTQ (Frantar et al., 2022): the columns that are still floats make up for each rounding error.

Inputs are correlated only within spans of channels. So the statistics grow as the weights do, and
all of a weight's spans advance together, which keeps a GPU's launches few.
"""

import torch
from torch.nn.functional import pad

from . import scaling
from .codes import BLOCK
from .tensor import NVFP4Tensor

_DAMPING = 0.01
_PIECE_VALUES = 1 << 26


class Moments:
    """Accumulates x.T @ x over the inputs of each of `count` weights, span by span."""

    def __init__(self, count: int, k: int, longest_span: int, device: torch.device) -> None:
        spans = -(-k // longest_span)
        self.span = -(-k // (spans * BLOCK)) * BLOCK
        self.sums = torch.zeros(
            count, spans, self.span, self.span, dtype=torch.float32, device=device
        )
        self.tokens = [0.0] * count

    def add(self, x: torch.Tensor, index: int = 0) -> None:
        """Adds inputs [tokens, K] to the sums of the weight at `index`."""
        spans = self.in_spans(x)
        self.sums[index].baddbmm_(spans, spans.mT)
        self.tokens[index] += len(x)

    def in_spans(self, x: torch.Tensor) -> torch.Tensor:
        """Returns [..., rows, K] as float32 [..., spans, span, rows], padded with zeros."""
        padded = pad(x.float(), (0, self.sums.shape[1] * self.span - x.shape[-1]))
        return torch.unflatten(padded.mT, -2, (-1, self.span))

    def hessians(self, which: slice) -> torch.Tensor:
        """Returns damped Hessians. The fewer the tokens, the less their correlations count.

        With no token, it is a multiple of the identity, and the result is the plain search's.
        """
        sums = self.sums[which]
        mean = sums.diagonal(0, -2, -1).mean((-2, -1))[:, None, None]
        hessians = sums / torch.where(mean > 0, mean, 1.0)[..., None]
        tokens = sums.new_tensor(self.tokens[which]).clamp(min=1)[:, None, None]
        diagonal = hessians.diagonal(0, -2, -1)
        diagonal += diagonal * (_DAMPING + self.span / tokens) + _DAMPING + 1 / tokens
        return hessians


def quantize_gptq(
    weight: torch.Tensor, global_scale: torch.Tensor, moments: Moments
) -> NVFP4Tensor:
    """Quantizes [N, K] or [count, N, K] by GPTQ, under a global scale for each matrix or row."""
    *_, n, k = weight.shape
    weights, scales = (
        weight.reshape(-1, n, k),
        global_scale.reshape(weight.shape[:-2].numel(), -1, 1),
    )
    data, bits = (weight.new_empty(len(weights), n, k // d, dtype=torch.uint8) for d in (2, BLOCK))
    step = max(1, _PIECE_VALUES // (n * k))
    for piece in (slice(first, first + step) for first in range(0, len(weights), step)):
        values, own_bits = _rounded(
            moments.in_spans(weights[piece]), moments.hessians(piece), scales[piece].mT
        )
        bits[piece] = own_bits.flatten(1, 2).mT[..., : k // BLOCK]
        blocks = values.flatten(1, 2).mT[..., :k].unflatten(-1, (-1, BLOCK))
        data[piece] = scaling.encode_blocks(blocks, bits[piece], scales[piece])
    data, bits = (part.view(*weight.shape[:-1], -1) for part in (data, bits))
    return NVFP4Tensor(data, bits.view(torch.float8_e4m3fn), global_scale)


def _rounded(
    columns: torch.Tensor, hessians: torch.Tensor, multiplier: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the rounded [count, spans, span, N] and its scales [count, spans, blocks, N]."""
    order = _act_order(hessians.diagonal(0, -2, -1))
    columns = _taken(columns, order).contiguous()
    shares, importance = _factored(_taken(_taken(hessians, order).mT, order))
    scales = []
    for start in range(0, columns.shape[2], BLOCK):
        own, later = slice(start, start + BLOCK), slice(start + BLOCK, None)
        block = columns[:, :, own]
        bits = scaling.searched_scales(block.mT, multiplier, importance[:, :, None, own])
        step, errors = scaling.value_of(bits) * multiplier, torch.empty_like(block)
        within = shares[:, :, own, own, None]
        for column, error, share in zip(
            *(t.unbind(2) for t in (block, errors, within)), strict=True
        ):
            torch.addcmul(column, scaling.nearest(column / step), step, value=-1, out=error)
            block.addcmul_(share, error[:, :, None], value=-1)  # its own share is 1: it is rounded
        columns.flatten(0, 1)[:, later].baddbmm_(
            shares.flatten(0, 1)[:, own, later].mT, errors.flatten(0, 1), alpha=-1
        )
        scales.append(bits)
    block_order = order[..., ::BLOCK]
    return _taken(columns, order.argsort()), _taken(torch.stack(scales, 2), block_order.argsort())


def _taken(rows: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return rows.gather(2, order[..., None].expand_as(rows))


def _act_order(diagonal: torch.Tensor) -> torch.Tensor:
    """Orders the columns by importance (GPTQ's act-order), keeping each block together."""
    sizes, within = torch.unflatten(diagonal, -1, (-1, BLOCK)).sort(
        dim=-1, descending=True, stable=True
    )
    blocks = sizes[..., 0].argsort(dim=-1, descending=True, stable=True)
    return (_taken(within, blocks) + blocks[..., None] * BLOCK).flatten(-2)


def _factored(hessians: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each later column's share of a column's error, and the cost of what stays."""
    # With H = R R.T for an upper R, the inverse of R is the Cholesky factor of the inverse of H.
    upper = torch.linalg.cholesky(hessians.flip(-2, -1)).flip(-2, -1)
    diagonal = upper.diagonal(0, -2, -1)
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    shares = torch.linalg.solve_triangular(
        upper / diagonal[..., None, :], identity, upper=True, unitriangular=True
    )
    return shares.contiguous(), diagonal.square()
