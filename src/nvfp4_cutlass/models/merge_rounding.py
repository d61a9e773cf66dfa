"""Quantizes a weight again after an adapter has changed it, in the format that it had."""

import math
from collections.abc import Iterable

import torch

from ..formats.codes import LARGEST_CODE, LARGEST_SCALE
from ..formats.fp8 import FP8Tensor
from ..formats.gptq import Moments, quantize_gptq
from ..formats.tensor import NVFP4Tensor
from ..nn.holder import Weight

_RANGE = LARGEST_CODE * LARGEST_SCALE * 1.001  # One global scale covers this, with rounding.


def growth_of(weights: Iterable[tuple[Weight, torch.Tensor]]) -> torch.Tensor:
    """Returns the factor [..., 1] that the global scales need to hold each weight's new floats.

    Weights that a server fuses must grow alike. The factor is a power of two, which keeps the grid.
    """
    needs = []
    for old, floats in weights:
        largest = floats.abs().amax(-1)
        if isinstance(old, NVFP4Tensor):
            needs.append((largest / _global_scale(old)).nan_to_num().amax(-1, keepdim=True))
        else:
            needs.append(largest.new_zeros(*largest.shape[:-1], 1))
    most = torch.stack([need.cpu() for need in needs]).amax(0)
    return (most / _RANGE).clamp(min=1).log2().ceil().exp2()


def requantized(
    old: Weight, floats: torch.Tensor, change: torch.Tensor, growth: torch.Tensor, longest_span: int
) -> Weight:
    """Returns `floats`, which are [N, K] or [E, N, K] and differ by `change`, in `old`'s format."""
    if isinstance(old, FP8Tensor):
        return _as_fp8(floats, old) if change.any() else old
    if growth.max() == 1 and not change.any():
        return old
    # Rounding to nearest would undo a small change. So we take the change's own rows for
    # calibration: errors then go where the adapter does not look.
    matrices = change.reshape(-1, *change.shape[-2:])
    moments = Moments(len(matrices), floats.shape[-1], longest_span, floats.device)
    for index, rows in enumerate(matrices):
        moments.add(rows / rows.abs().max().clamp(min=torch.finfo().tiny), index)
        moments.tokens[index] = math.inf  # These rows are exact, and not a noisy sample.
    growth, linear = growth.to(floats.device), old.to_layout("linear")
    new = quantize_gptq(floats, _global_scale(old) * growth, moments)
    # An expert that no token reached in training has not changed, and keeps its codes.
    is_kept = (growth == 1)[..., None] & ~change.any((-2, -1), keepdim=True)
    data = torch.where(is_kept, linear.data.view(torch.uint8), new.data)
    scales = torch.where(is_kept, linear.scales.view(torch.uint8), new.scales.view(torch.uint8))
    return NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), new.global_scale)


def _global_scale(weight: NVFP4Tensor) -> torch.Tensor:
    return torch.as_tensor(weight.global_scale, device=weight.device)


def _as_fp8(floats: torch.Tensor, like: FP8Tensor) -> FP8Tensor:
    largest = torch.nn.functional.max_pool2d(floats.abs()[None], like.block, ceil_mode=True)[0]
    scale = torch.maximum(like.scale, largest / LARGEST_SCALE)
    ones = torch.ones_like(floats, dtype=torch.float8_e4m3fn).view(torch.uint8)
    codes = (floats / FP8Tensor(ones, scale).dequantize()).nan_to_num()
    codes = codes.clamp(-LARGEST_SCALE, LARGEST_SCALE).to(torch.float8_e4m3fn)
    return FP8Tensor(codes.view(torch.uint8), scale)
