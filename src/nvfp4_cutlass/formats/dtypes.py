"""The float types that kernels read and write, and the words for them in messages."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from ..runtime.operator import PLAIN_TYPES


class FloatType(NamedTuple):
    name: str
    cpp: str
    code: int  # of FloatType in cpp/common/abi.h


FLOAT_TYPES = {
    torch.float16: FloatType("fp16", "__half", 0),
    torch.bfloat16: FloatType("bf16", "__nv_bfloat16", 1),
    torch.float32: FloatType("fp32", "float", 2),
}
DTYPES = {kind.name: dtype for dtype, kind in FLOAT_TYPES.items()}
KERNEL_DTYPES = tuple(FLOAT_TYPES)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (*KERNEL_DTYPES, torch.float64)
CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def format_of(dtype: torch.dtype) -> str:
    """Returns our name for a float type, such as "bf16", or torch's if no kernel reads it."""
    return FLOAT_TYPES[dtype].name if dtype in FLOAT_TYPES else str(dtype).removeprefix("torch.")


def activation_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    return KERNEL_DTYPES if device.type == "cpu" else HALF_DTYPES


def kind_of(value: object) -> str:
    """Describes a value for an error message: a tensor by its dtype, anything else by its type."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return f"a {value.dtype} tensor"  # type: ignore[attr-defined]
    if isinstance(value, torch.Tensor):
        # Other libraries' quantized tensors pose as floats, some under our class's name.
        return f"a {kind.__module__}.{kind.__name__}, a tensor subclass that says {value.dtype}"
    return kind.__name__


def _any_of(dtypes: Collection[torch.dtype]) -> str:
    *others, last = map(str, dtypes)
    return f"{', '.join(others)} or {last}"


def check_dtype(name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(value, torch.dtype) or value not in allowed:
        given = value if isinstance(value, torch.dtype) else f"{value!r}, which is no torch.dtype"
        raise TypeError(f"{name} must be {_any_of(allowed)}, got {given}")


def check_tensor(name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(value, torch.Tensor) or value.dtype not in allowed:
        kinds = _any_of(allowed).replace("torch.", "")
        raise TypeError(f"{name} must be a {kinds} tensor, got {kind_of(value)}")
