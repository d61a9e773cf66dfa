"""Converts MXFP4 to NVFP4. The codes are the same, and a power of two is an e4m3 number."""

import warnings

import torch

from . import codes
from .dtypes import CODE_DTYPES, check_tensor
from .tensor import NVFP4Tensor

MX_BLOCK = 32
_BIAS, _NAN = 127, 255  # of an e8m0 scale
_LOWEST, _HIGHEST = -9, 8  # the powers of two that e4m3 holds


def from_mxfp4(data: torch.Tensor, scales: torch.Tensor) -> NVFP4Tensor:
    """Returns MXFP4 values as NVFP4, with a global scale for each row. Waits for the GPU.

    It is exact, and shares `data`, if each row's scales span at most 18 powers of two. Blocks
    below that range are rounded, in a copy and with a warning.

    Args:
        data: uint8 or float4_e2m1fn_x2 [..., rows, K/2], the even element in the low nibble.
        scales: float8_e8m0fnu, or its bits as uint8, [..., rows, K/32].
    """
    tensor, error = convert(data, scales)
    if error:
        warnings.warn(rounding_message(error), stacklevel=2)
    return tensor


def rounding_message(error: float) -> str:
    return (
        "some MXFP4 rows have scales that span more than 18 powers of two, so their smallest "
        f"blocks were rounded, by at most {error:.3g}"
    )


def convert(data: torch.Tensor, scales: torch.Tensor) -> tuple[NVFP4Tensor, float]:
    """Returns the NVFP4 tensor, and the largest amount by which any value changed."""
    _check(data, scales)
    packed, count = data.view(torch.uint8), scales.shape[-1]
    bits = packed.new_empty(*scales.shape[:-1], 2 * count)
    by_row = torch.empty(scales.shape[:-1], dtype=torch.float32, device=data.device)
    if data.is_meta or not data.numel():
        return NVFP4Tensor(data, bits.view(torch.float8_e4m3fn), by_row.fill_(1)), 0.0
    blocks = given = packed.reshape(-1, count, MX_BLOCK // 2)
    exponents, error = scales.view(torch.uint8).reshape(-1, count), 0.0
    step = max(1, codes.PIECE_VALUES // (count * MX_BLOCK))
    for rows in (slice(start, start + step) for start in range(0, len(blocks), step)):
        if (exponents[rows] == _NAN).any():
            raise ValueError("scales must not be NaN (byte 0xff), but some are")
        in_use = (blocks[rows] & 0x77).contiguous().view(torch.int64).any(-1)
        powers, shifts = _split(exponents[rows].int() - _BIAS, in_use)
        by_row.view(-1)[rows] = _power_of_two(shifts)
        fitted = _power_of_two(powers.clamp(_LOWEST, _HIGHEST)).to(torch.float8_e4m3fn)
        bits.view(-1, count, 2)[rows] = fitted.view(torch.uint8)[..., None]
        if (too_small := in_use & (powers < _LOWEST)).any():
            blocks = blocks.clone() if blocks is given else blocks
            rounded, changes = _shrink(blocks[rows][too_small], powers[too_small] - _LOWEST)
            blocks[rows][too_small] = rounded
            units = (shifts[:, None] + _LOWEST).expand_as(powers)[too_small].double().exp2()
            error = max(error, float((changes * units).max()))
    if blocks is not given:
        data = blocks.reshape(packed.shape).view(data.dtype)
    return NVFP4Tensor(data, bits.view(torch.float8_e4m3fn), by_row), error


def _split(exponents: torch.Tensor, in_use: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits each exponent into a part for its block's scale and a part for its row's."""
    largest = torch.where(in_use, exponents, -_BIAS).amax(-1)
    # A subnormal global scale could be flushed to zero.
    shifts = torch.where(in_use.any(-1), largest - _HIGHEST, 0).clamp(min=1 - _BIAS)
    return exponents - shifts[:, None], shifts


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return ((exponents + _BIAS) << 23).view(torch.float32)


def _shrink(blocks: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the codes nearest to each block times 2^exponent, and each block's largest error."""
    ones = blocks.new_full((len(blocks), 2), 0x38)
    wanted = codes.decode(blocks, ones).double() * exponents.double().exp2()[:, None]
    rounded = codes.encode(wanted.float())
    return rounded, (codes.decode(rounded, ones) - wanted).abs().amax(-1)


def _check(data: torch.Tensor, scales: torch.Tensor) -> None:
    check_tensor("data", data, CODE_DTYPES)
    check_tensor("scales", scales, (torch.uint8, torch.float8_e8m0fnu))
    if data.ndim == 0 or data.shape[-1] * 2 % MX_BLOCK:
        raise ValueError(
            f"data must have shape [..., rows, K/2] with K a multiple of 32, got {list(data.shape)}"
        )
    if list(scales.shape) != (shape := [*data.shape[:-1], data.shape[-1] * 2 // MX_BLOCK]):
        raise ValueError(
            f"scales must have shape {shape} for data of shape {list(data.shape)}, got "
            f"{list(scales.shape)}"
        )
    if scales.device != data.device:
        raise ValueError(f"scales are on {scales.device}, but data is on {data.device}")
