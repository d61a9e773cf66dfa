"""Choosing the global scale and the block scales, in plain PyTorch. Block scales are e4m3 bits."""

import torch

from . import codes

METHODS = ("max", "search")

# The block scale of the largest value. The search needs room above it.
_TOP_SCALES = {"max": codes.LARGEST_SCALE, "search": 256.0}
# In e4m3 steps from max / 6. The last puts the block's largest value near 3.5.
_NEIGHBOURS = (1, -1, 2, -2, 3, 4, 5, 6)
_LARGEST_BITS = 0x7E
_FLOAT_EXPONENT = 0x7F800000


def check_method(method: object) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'max' or 'search', got {method!r}")


def piece_values(device: torch.device) -> int:
    """For work of many passes: a CPU wants a piece in its cache, and a GPU few launches."""
    return 1 << 17 if device.type == "cpu" else 1 << 24


def largest_of(x: torch.Tensor) -> torch.Tensor:
    """max|x| in float32, without a copy of x."""
    if x.numel() == 0:
        return x.new_zeros((), dtype=torch.float32)
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).float()


def global_scale_for(largest: torch.Tensor, method: str = "max") -> torch.Tensor:
    # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently.
    scale = largest / torch.full_like(largest, codes.LARGEST_CODE * _TOP_SCALES[method])
    return torch.where(scale == 0, 1.0, scale)


def value_of(bits: torch.Tensor) -> torch.Tensor:
    return bits.view(torch.float8_e4m3fn).float()


def max_scales(blocks: torch.Tensor, multiplier: torch.Tensor) -> torch.Tensor:
    """ModelOpt's rule, for float32 [..., blocks, 16] and a global scale [..., 1]."""
    largest = blocks.abs().amax(dim=-1)
    wanted = largest / (codes.LARGEST_CODE * multiplier)
    is_zero = (wanted == 0) | (largest == 0)  # under a global scale of 0, that was 0 / 0
    wanted = torch.where(is_zero, 1.0, wanted.clamp(codes.SMALLEST_SCALE, codes.LARGEST_SCALE))
    usable = largest.isfinite() & multiplier.isfinite() & (multiplier >= 0)
    return torch.where(usable, wanted, torch.nan).to(torch.float8_e4m3fn).view(torch.uint8)


def searched_scales(
    blocks: torch.Tensor, multiplier: torch.Tensor, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Of max_scales and its neighbours, the one with the least weighted squared error."""
    sizes = blocks.abs()

    def error_of(bits: torch.Tensor) -> torch.Tensor:
        scales = value_of(bits)
        wanted = sizes / (scales * multiplier).unsqueeze(-1)
        errors = nearest(wanted).sub_(wanted).square_()
        if importance is not None:
            errors *= importance
        # Without the global scale, whose square could leave float32's range.
        return errors.sum(-1) * scales.square()

    best = first = max_scales(blocks, multiplier)
    least = error_of(first)  # NaN for a NaN scale, which therefore stays
    for offset in _NEIGHBOURS:
        bits = (first.to(torch.int16) + offset).clamp_(1, _LARGEST_BITS).to(torch.uint8)
        error = error_of(bits)
        best, least = torch.where(error < least, bits, best), torch.minimum(error, least)
    return best


def power_below(values: torch.Tensor) -> torch.Tensor:
    """The largest power of two that is at most |value|, of float32 values."""
    return (values.view(torch.int32) & _FLOAT_EXPONENT).view(torch.float32)


def nearest(values: torch.Tensor) -> torch.Tensor:
    """The value of the code that codes.encode would give."""
    clamped = values.clamp(-codes.LARGEST_CODE, codes.LARGEST_CODE)
    # Adding this much leaves float32 with just the bits that e2m1 has at that size.
    power, shift = power_below(clamped).clamp_(min=1), 1.5 * 2**22
    return clamped.add_(power, alpha=shift).sub_(power, alpha=shift)


def encode_blocks(
    blocks: torch.Tensor, bits: torch.Tensor, multiplier: torch.Tensor
) -> torch.Tensor:
    return codes.encode((blocks / (value_of(bits) * multiplier).unsqueeze(-1)).flatten(-2))
