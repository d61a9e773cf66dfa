"""Takes a grouped product's gradient back to its rows, without waiting for the GPU.

Our kernels sum along K, where the scales' blocks lie, but this product sums along N. So the weights
are decoded, some columns of all the experts at a time, and multiplied as floats.
"""

from dataclasses import replace

import torch

from ..formats.codes import BLOCK
from ..formats.fp8 import FP8Tensor
from ..formats.tensor import NVFP4Tensor
from . import backward, float_groups

Weights = NVFP4Tensor | FP8Tensor
PIECE_VALUES = 1 << 28  # At most this many are decoded at once, unless _COLUMNS alone hold more.
_COLUMNS = 128  # Pieces are a multiple of this wide, so that they fill a kernel's tiles.


def to_rows(
    grad: torch.Tensor, weights: Weights, ends: torch.Tensor, multiplier: float | torch.Tensor = 1.0
) -> torch.Tensor:
    """Returns multiplier * grad[start:end] @ weights[e] for each group e, and zeros past the last.

    `ends` is as in float_groups.py. Only NVFP4 weights take a multiplier.
    """
    (groups, n, k), count = weights.shape, len(grad)
    if not (count and groups and n and k):
        return grad.new_zeros(count, k)
    if isinstance(weights, NVFP4Tensor):
        weights = weights.to_layout("linear")
    tiles = None if float_groups.has_kernel(grad, groups) else float_groups.Tiles(ends, count)
    rows = grad if tiles is None else tiles.tiled(grad)
    held = n * (groups if tiles is None else len(rows))
    held *= 4 if isinstance(weights, FP8Tensor) else 1  # FP8 is decoded by way of float32.
    width = max(1, PIECE_VALUES // held // _COLUMNS) * _COLUMNS

    def product(start: int) -> torch.Tensor:
        piece = _columns(weights, start, min(start + width, k))
        if tiles is None:
            return float_groups.grouped_mm(rows, _decoded(piece, multiplier, grad.dtype), ends)
        return tiles.untiled(rows @ _decoded(_taken(piece, tiles.groups), multiplier, grad.dtype))

    with torch.autocast(grad.device.type, enabled=False):
        pieces = [product(start) for start in range(0, k, width)]
    result = pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
    return result.masked_fill_((torch.arange(count, device=ends.device) >= ends[-1])[:, None], 0)


def _columns(weights: Weights, start: int, stop: int) -> Weights:
    if stop - start == weights.shape[2]:
        return weights
    if isinstance(weights, NVFP4Tensor):
        data = weights.data.view(torch.uint8)[..., start // 2 : stop // 2]
        scales = weights.scales.view(torch.uint8)[..., start // BLOCK : stop // BLOCK]
        return NVFP4Tensor(data, scales, weights.global_scale)
    scale = weights.scale
    if scale.shape[2] > 1:  # A piece may cut a block, so each column gets its own scale.
        scale = scale[..., torch.arange(start, stop, device=scale.device) // weights.block[1]]
    return replace(weights, data=weights.data[..., start:stop], scale=scale)


def _taken(weights: Weights, groups: torch.Tensor) -> Weights:
    """Returns a copy of the matrices with these indices."""
    if isinstance(weights, FP8Tensor):
        return replace(weights, data=weights.data[groups], scale=weights.scale[groups])
    scale = weights.global_scale
    if isinstance(scale, torch.Tensor) and scale.numel() > 1 and len(scale) > 1:
        scale = scale[groups]
    data, scales = (part.view(torch.uint8)[groups] for part in (weights.data, weights.scales))
    return NVFP4Tensor(data, scales, scale)


def _decoded(
    weights: Weights, multiplier: float | torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    if isinstance(weights, FP8Tensor):
        return weights.dequantize(dtype)
    return backward.decoded(weights, multiplier, dtype)
