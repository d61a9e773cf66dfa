"""Test inputs and a float64 reference, written from the format's definition alone.

Nothing here calls the library, except to wrap finished bytes in an NVFP4Tensor.
"""

import math
from dataclasses import dataclass

import torch

import nvfp4_cutlass as nv

MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
CODE_VALUES = MAGNITUDES + [-float(value) for value in MAGNITUDES]
SCALE_VALUES = [
    byte * 2.0**-9 if byte < 8 else (8 + byte % 8) * 2.0 ** (byte // 8 - 10) for byte in range(127)
]
NAN_SCALE = 0x7F
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def values_of(data, scales):
    """Code x scale in float64, from uint8 data and uint8 linear scales."""
    table = torch.tensor(CODE_VALUES, dtype=torch.float64, device=data.device)
    codes = torch.stack([table[(data % 16).int()], table[(data // 16).int()]], dim=-1).flatten(-2)
    table = torch.tensor(SCALE_VALUES, dtype=torch.float64, device=data.device)
    return codes * table[scales.int()].repeat_interleave(16, dim=-1)


def block(scales, padding=0):
    """Linear uint8 scales [..., rows, cols] in the blocked layout."""
    *lead, rows, cols = scales.shape
    across = math.ceil(cols / 4)
    r = torch.arange(rows, device=scales.device)[:, None]
    c = torch.arange(cols, device=scales.device)[None, :]
    offsets = (r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    blocked = scales.new_full((*lead, math.ceil(rows / 128) * across * 512), padding)
    blocked[..., offsets.flatten()] = scales.flatten(-2)
    return blocked


def wrap(data, scales, layout="linear", global_scale=None):
    """Blocked scales get NaN in their padding, which must never reach a result."""
    if layout == "blocked":
        scales = block(scales if scales.ndim > 1 else scales[None], NAN_SCALE)
    return nv.NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), global_scale, layout)


@dataclass
class Operand:
    """What the library is given, and its exact values."""

    given: object
    values: torch.Tensor


def random_bytes(shape, device, scale_bytes=(0, 127)):
    *lead, k = shape
    data = torch.randint(256, (*lead, k // 2), dtype=torch.uint8, device=device)
    return data, torch.randint(*scale_bytes, (*lead, k // 16), dtype=torch.uint8, device=device)


def random_operand(kind, shape, device, layout="linear", global_scale=None, scale_bytes=(0, 127)):
    if kind != "nvfp4":
        floats = torch.randn(shape, device=device).to(DTYPES[kind])
        return Operand(floats, floats.double())
    data, scales = random_bytes(shape, device, scale_bytes)
    values = values_of(data, scales)
    if isinstance(global_scale, torch.Tensor):
        values = values * global_scale.double()[..., None]
    elif global_scale is not None:
        values = values * global_scale
    return Operand(wrap(data, scales, layout, global_scale), values)


def filled(shape, device, byte=0x22, scale=0x38, layout="linear", global_scale=None):
    """By default, ones."""
    *lead, k = shape
    data = torch.full((*lead, k // 2), byte, dtype=torch.uint8, device=device)
    scales = torch.full((*lead, k // 16), scale, dtype=torch.uint8, device=device)
    return wrap(data, scales, layout, global_scale)


def poisoned(shape, dtype, device):
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def product_and_slack(a, b, alpha=1.0, bias=None):
    """alpha * a @ b.mT + bias, and the documented bound on its error before the rounding."""
    exact, size = alpha * (a @ b.mT), abs(alpha) * (a.abs() @ b.abs().mT)
    if bias is not None:
        exact, size = exact + bias.double(), size + bias.double().abs()
    return exact, (a.shape[-1] / 16 + 16) * 2.0**-23 * size


def assert_product(result, a, b, alpha=1.0, bias=None):
    assert_within(result, *product_and_slack(a, b, alpha, bias))


def assert_within(result, exact, slack):
    """Holds every element to `slack`, and one rounding."""
    assert result.shape == exact.shape
    info = torch.finfo(result.dtype)
    rounding = (exact.abs() + slack).clamp(min=info.smallest_normal) * info.eps / 2
    wrong = ~((result.double() - exact).abs() <= slack + rounding)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {first}, "
            f"{result[first].item()} should be {exact[first].item()} +- {slack[first].item():.3g}"
        )


def activated(activation, gate, up=1.0):
    if isinstance(activation, nv.ClampedSwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return (up + activation.up_offset) * gate * torch.sigmoid(activation.alpha * gate)
    if activation == "relu2":
        return gate.relu() ** 2 * up
    if activation == "silu":
        return torch.nn.functional.silu(gate) * up
    approximate = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
    return torch.nn.functional.gelu(gate, approximate=approximate) * up


def unit_weights(shape, device, layout="linear", by_row=False):
    """They keep the size of their input, with a global scale of its own for each batch or row."""
    scale_shape = shape[:-1] if by_row else (*shape[:-2], 1)
    scale = (torch.rand(scale_shape, device=device) + 0.5) / (3 * math.sqrt(max(shape[-1], 1)))
    return random_operand("nvfp4", shape, device, layout, scale, (0x30, 0x40))
