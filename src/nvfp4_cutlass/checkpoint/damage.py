"""Detects damaged weights, such as the zeros that an interrupted download leaves in a file."""

import torch

from ..formats.codes import BLOCK_BYTES, PIECE_VALUES
from ..formats.mxfp4 import MX_BLOCK
from ..formats.tensor import NVFP4Tensor

_ADVICE = "the file is damaged, perhaps by an interrupted download"
_RUN = 16  # This many blocks are judged together.
# Producers give these scales to a block of zeros, or to one that underflows.
_NVFP4_IDLE_SCALES = [*range(9), 0x20, 0x38]
_MXFP4_IDLE_SCALES = [0, 1, 127]


def checked_nvfp4(weight: NVFP4Tensor) -> NVFP4Tensor:
    """Checks a contiguous weight with linear scales, and repairs its all-zero rows in place."""
    data, bits = weight.data.view(torch.uint8), weight.scales.view(torch.uint8)
    check_not_blank(bits)
    scale = weight.global_scale
    if isinstance(scale, torch.Tensor) and not scale.all():
        dead = (scale == 0).expand(data.shape[:-1])
        # An all-zero weight, such as a pruned expert's, gets 0 / 0 for its scales.
        if not (((bits[dead] & 0x7F) == 0x7F).all(-1) | ((data[dead] & 0x77) == 0).all(-1)).all():
            raise ValueError(f"its global scale is zero or not finite, but it has codes: {_ADVICE}")
        data[dead], bits[dead] = 0, 0x38
        weight = NVFP4Tensor(weight.data, weight.scales, torch.where(scale == 0, 1.0, scale))
    weight.validate()
    _check_runs(data, bits, BLOCK_BYTES, _NVFP4_IDLE_SCALES)
    return weight


def check_mxfp4(data: torch.Tensor, bits: torch.Tensor) -> None:
    check_not_blank(bits)
    _check_runs(data, bits, MX_BLOCK // 2, _MXFP4_IDLE_SCALES)
    codes, scales = _runs(data, bits, MX_BLOCK // 2)
    if (codes[scales.amax(-1) == 0] & 0x7777777777777777).any():
        raise ValueError(f"a stretch of its scales is zero where its codes are not: {_ADVICE}")


def check_not_blank(scales: torch.Tensor) -> None:
    if scales.numel() and not scales.any():
        raise ValueError(f"all of its scales are zero: {_ADVICE}")


def _runs(data: torch.Tensor, bits: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes, as 64-bit words, and the scales of each whole run of blocks."""
    count = bits.numel() // _RUN
    words = data.flatten()[: count * _RUN * size].view(torch.int64)
    return words.view(count, _RUN * size // 8), bits.flatten()[: count * _RUN].view(count, _RUN)


def _check_runs(data: torch.Tensor, bits: torch.Tensor, size: int, idle: list[int]) -> None:
    """Refuses a run of zero codes whose scales vary, since those were fitted to real values."""
    step = PIECE_VALUES // (_RUN * size)
    for codes, scales in zip(*(each.split(step) for each in _runs(data, bits, size)), strict=True):
        blank = scales[~codes.any(-1)]
        if len(blank):
            is_idle = torch.isin(blank, blank.new_tensor(idle))
            if (blank.masked_fill(is_idle, 255).amin(-1) < (blank * ~is_idle).amax(-1)).any():
                raise ValueError(
                    f"a stretch of its codes is zero where its scales are not: {_ADVICE}"
                )
