"""Encodes and decodes e2m1 codes and their e4m3 block scales, in plain PyTorch."""

import torch

BLOCK = 16  # values that share a scale
BLOCK_BYTES = BLOCK // 2  # of their codes
BYTES_PER_VALUE = (BLOCK_BYTES + 1) / BLOCK  # with its share of a scale
LARGEST_CODE = 6.0
LARGEST_SCALE = 448.0
SMALLEST_SCALE = 2.0**-9

# Work in pieces of this many values, so that scratch memory does not grow with the tensor.
PIECE_VALUES = 1 << 22


def decode(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Returns code x scale in float32, which is exact, from uint8 data and linear scales."""
    codes = torch.stack((data & 0xF, data >> 4), dim=-1).to(torch.int16)
    # Placed like this in a float16, a code reads as its value x 2^-14.
    values = (((codes & 8) << 12) | ((codes & 7) << 9)).view(torch.float16).float()
    blocks = values.reshape(*scales.shape, BLOCK)
    blocks *= scales.view(torch.float8_e4m3fn).float().unsqueeze(-1) * 2.0**14
    return blocks.flatten(-2)


def encode(values: torch.Tensor) -> torch.Tensor:
    """Packs the nearest code of each float32. Ties go to the even code, and NaN to zero."""
    size = values.abs().nan_to_num(nan=0.0)
    # The grid's step doubles at 2 and again at 4.
    codes = torch.minimum((size * 2).round(), size.round() + 2)
    codes = torch.minimum(codes, (size / 2).round() + 4).clamp(max=7).to(torch.uint8)
    codes |= (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | (codes[..., 1::2] << 4)
