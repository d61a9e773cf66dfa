"""Wraps every private name of torch that we call, and gives each a public stand-in.

The private ones save microseconds on each call. A torch that drops one makes us slower, not wrong.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ..errors import PerformanceWarning

_missing: list[str] = []


def _find(path: str, stand_in: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        if torch.version.cuda or "cuda" not in path:
            _missing.append(f"torch.{path}")
        return stand_in


@functools.cache
def warn_of_stand_ins() -> None:
    if _missing:
        message = f"calls are slower, because torch {torch.__version__} lacks {', '.join(_missing)}"
        warnings.warn(f"{message}. Upgrade nvfp4-cutlass.", PerformanceWarning, stacklevel=2)


current_device: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_on_current_gpu: Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)

# Each of these only spares a slower check, or torch's dispatcher, so "yes" is always safe.
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)
may_be_in_a_mode: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
may_be_transformed: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
_knows_dual_level = _find("autograd.forward_ad._current_level", None) is not None


def may_have_tangents() -> bool:
    return not _knows_dual_level or forward_ad._current_level >= 0


_use_count = _find("_C._storage_Use_Count", None)


def may_have_other_views(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    # The tensor and `storage` are two uses.
    return _use_count is None or bool(_use_count(storage._cdata) > 2)


_scaled_mm = _find("_scaled_mm", None)


def nvfp4_scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    a_scales: torch.Tensor,
    b_scales: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Computes out = a @ b with cuBLASLt, from NVFP4 codes and blocked scales."""
    if _scaled_mm:
        _scaled_mm(a, b, a_scales, b_scales, out_dtype=out.dtype, out=out)
        return
    public = torch.nn.functional
    recipe, swizzle = public.ScalingType.BlockWise1x16, public.SwizzleType.SWIZZLE_32_4_4
    out.copy_(
        public.scaled_mm(
            a, b, a_scales, recipe, b_scales, recipe, swizzle, swizzle, None, out.dtype
        )
    )


def fp8_scaled_mm(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Returns (scale * a) @ (scale * b) in bf16, by cuBLASLt."""
    if _scaled_mm:
        return _scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16)  # type: ignore[no-any-return]
    recipe = torch.nn.functional.ScalingType.TensorWise
    return torch.nn.functional.scaled_mm(a, b, scale, recipe, scale, recipe)


# torch has no public pytree yet. It is unlikely to drop the private one before it adds that.
pytree: Any = _find("utils._pytree", None) or importlib.import_module("torch.utils.pytree")


def mark_dynamic(tensor: torch.Tensor, axes: list[int]) -> None:
    """Tells torch.compile that these sizes vary. Without that, it compiles for each size."""
    # The name is looked up only now, because importing the compiler takes seconds.
    _find("_dynamo.maybe_mark_dynamic", lambda *_: None)(tensor, axes)


def sizes_of_one_vary() -> contextlib.AbstractContextManager[Any]:
    """Lets a symbolic size be 1. Without that, torch traces and compiles apart for a size of 1."""
    with contextlib.suppress(ImportError):
        config = importlib.import_module("torch.fx.experimental._config")
        if hasattr(config, "backed_size_oblivious"):
            return config.patch(backed_size_oblivious=True)  # type: ignore[no-any-return]
    return contextlib.nullcontext()
