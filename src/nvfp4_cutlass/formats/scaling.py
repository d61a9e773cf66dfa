"""Chooses global scales and block scales in plain PyTorch. Block scales are e4m3 bits."""

import torch

from . import codes

METHODS = ("max", "search")

# The block scale of the largest value. The search needs room above it.
_TOP_SCALES = {"max": codes.LARGEST_SCALE, "search": 256.0}
# In e4m3 steps from max / 6. The highest puts the block's largest value near 3.5.
_STEPS_DOWN, _STEPS_UP = 2, 6
_LARGEST_BITS = 0x7E
_FLOAT_EXPONENT = 0x7F800000


def check_method(method: object) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'max' or 'search', got {method!r}")


def piece_values(device: torch.device) -> int:
    """Returns a size for pieces of work: a CPU wants one in its cache, a GPU few launches."""
    return 1 << 15 if device.type == "cpu" else 1 << 23


def largest_of(x: torch.Tensor) -> torch.Tensor:
    """Returns the largest magnitude in float32, without a copy of x."""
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
    """Returns scales by ModelOpt's rule, for [..., blocks, 16] and a global scale [..., 1]."""
    largest = blocks.abs().amax(dim=-1)
    wanted = largest / (codes.LARGEST_CODE * multiplier)
    is_zero = (wanted == 0) | (largest == 0)  # under a global scale of 0, that was 0 / 0
    wanted = torch.where(is_zero, 1.0, wanted.clamp(codes.SMALLEST_SCALE, codes.LARGEST_SCALE))
    usable = largest.isfinite() & multiplier.isfinite() & (multiplier >= 0)
    return torch.where(usable, wanted, torch.nan).to(torch.float8_e4m3fn).view(torch.uint8)


def searched_scales(
    blocks: torch.Tensor, multiplier: torch.Tensor, importance: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns the scale near max_scales' that has the least weighted squared error."""
    # All candidates at once, since a GPU's time goes to launches. The first is max_scales itself.
    first = max_scales(blocks, multiplier)
    steps = torch.arange(-_STEPS_DOWN, _STEPS_UP + 1, dtype=torch.int16, device=blocks.device)
    steps = steps.roll(-_STEPS_DOWN).view(-1, *[1] * first.ndim)
    bits = (first + steps).clamp_(1, _LARGEST_BITS).to(torch.uint8)
    bits[0] = first
    scales = value_of(bits)
    wanted = blocks.abs() / (scales * multiplier).unsqueeze(-1)
    squares = nearest(wanted).sub_(wanted).square_()
    if importance is not None:
        squares *= importance
    # Without the global scale, whose square could leave float32's range.
    errors = squares.sum(-1) * scales.square()
    # A NaN never wins, and never loses, so that a NaN scale stays.
    best = torch.where(errors < errors[0], errors, errors[0]).min(0, keepdim=True).indices
    return bits.gather(0, best)[0]


def power_below(values: torch.Tensor) -> torch.Tensor:
    """Returns the largest power of two that is at most each float32 value's magnitude."""
    return (values.view(torch.int32) & _FLOAT_EXPONENT).view(torch.float32)


def nearest(values: torch.Tensor) -> torch.Tensor:
    """Returns the value of the code that codes.encode would give."""
    clamped = values.clamp(-codes.LARGEST_CODE, codes.LARGEST_CODE)
    # Adding this much leaves float32 with just the bits that e2m1 has at that size.
    power, shift = power_below(clamped).clamp_(min=1), 1.5 * 2**22
    return clamped.add_(power, alpha=shift).sub_(power, alpha=shift)


def encode_blocks(
    blocks: torch.Tensor, bits: torch.Tensor, multiplier: torch.Tensor
) -> torch.Tensor:
    return codes.encode((blocks / (value_of(bits) * multiplier).unsqueeze(-1)).flatten(-2))
