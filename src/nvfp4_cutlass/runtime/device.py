"""The GPU that a tensor is on, and memory on it."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .memory import contiguous_strides
from .torch_private import current_device, empty_on_current_gpu

# The architectures that have a build target, with the SM count of a common card of each.
TYPICAL_SM_COUNT = {
    80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 103: 148, 110: 20, 120: 170, 121: 48
}  # fmt: skip
# CUDA 12's number for sm_110. It is not of sm_100's family, and CUDA 13 has no target for it.
_OLD_THOR = 101
OLDEST_ARCH = 80


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90
    sm_count: int
    name: str = ""  # empty if it is only imagined

    @property
    def target(self) -> str:
        """The nvcc target. Plain sm_100 and sm_120 lack the FP4 instructions."""
        if self.arch == 90:
            return "sm_90a"
        if self.arch // 10 in (10, 11, 12) and self.arch != _OLD_THOR:
            return f"sm_{self.arch // 10 * 10}f"
        # What we do not know gets PTX, which the driver compiles for any later GPU.
        return f"sm_{self.arch}" if self.arch in TYPICAL_SM_COUNT else "compute_80"

    @property
    def has_cutlass_fp4(self) -> bool:
        """Whether our block-scaled CUTLASS kernels are built for it."""
        return self.target in ("sm_100f", "sm_120f")


def named_gpu(arch: str, sm_count: int | None = None) -> Gpu:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch) if isinstance(arch, str) else None
    if not match or int(match[1]) not in TYPICAL_SM_COUNT:
        known = ", ".join(f"sm_{number}" for number in TYPICAL_SM_COUNT)
        raise ValueError(f"arch must be one of {known}, got {arch!r}")
    return Gpu(int(match[1]), sm_count or TYPICAL_SM_COUNT[int(match[1])])


@functools.cache
def _describe(device: torch.device) -> Gpu | None:
    if device.type != "cuda" or torch.version.hip:
        return None
    properties = torch.cuda.get_device_properties(device)
    arch = properties.major * 10 + properties.minor
    gpu = Gpu(arch, properties.multi_processor_count, properties.name)
    return gpu if arch >= OLDEST_ARCH else None


def gpu_of(device: torch.device) -> Gpu | None:
    """None unless the device is an NVIDIA GPU that our kernels run on."""
    if device.type == "cuda" and device.index is None:
        device = default_device()
    return _describe(device)


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def required_gpu() -> torch.device:
    device = default_device()
    if gpu_of(device) is None:
        raise RuntimeError("this needs an NVIDIA GPU of sm_80 or later; see `nvfp4-cutlass doctor`")
    return device


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Repeats torch.empty, in a third of its time where the device is the current GPU."""
    plain = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return plain
    strides, index = contiguous_strides(shape), device.index
    return lambda: (
        empty_on_current_gpu(shape, strides, dtype) if current_device() == index else plain()
    )
