"""Describes the GPU that a tensor is on, and allocates memory there."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .memory import contiguous_strides
from .torch_private import current_device, empty_on_current_gpu


class _Card(NamedTuple):
    sm_count: int
    shared_kibibytes: int  # the most that one CTA may have
    gigabytes_per_second: float
    teraflops: float  # dense, on 16-bit tensor cores with float32 sums
    gigahertz: float  # the boost clock


# NVIDIA's published figures for a common card of each architecture that has a build target.
_CARDS = {
    80: _Card(108, 163, 2039, 312, 1.41),  # A100 SXM 80 GB
    86: _Card(84, 99, 1008, 80, 1.86),  # RTX 3090 Ti
    87: _Card(16, 163, 205, 43, 1.3),  # Jetson AGX Orin 64 GB
    89: _Card(128, 99, 1008, 165, 2.52),  # RTX 4090
    90: _Card(132, 227, 3350, 989, 1.98),  # H100 SXM
    100: _Card(148, 227, 8000, 2250, 1.97),  # B200
    103: _Card(148, 227, 8000, 2250, 1.97),  # B300
    110: _Card(20, 227, 273, 258, 1.57),  # Jetson Thor: an eighth of its sparse FP4 rate
    120: _Card(170, 99, 1792, 210, 2.41),  # RTX 5090
    121: _Card(48, 99, 273, 125, 2.52),  # DGX Spark: an eighth of its sparse FP4 rate
}
TYPICAL_SM_COUNT = {arch: card.sm_count for arch, card in _CARDS.items()}
# This is CUDA 12's sm_110. It is not of sm_100's family, and CUDA 13 has no target for it.
_OLD_THOR = 101
OLDEST_ARCH = 80


@dataclass(frozen=True)
class Gpu:
    arch: int  # 90 for sm_90
    sm_count: int
    name: str = ""  # empty unless it is a device in this machine
    is_stand_in: bool = False  # a later GPU runs this architecture's PTX

    def standing_in_for(self, arch: int) -> "Gpu":
        """Returns this GPU as it poses for an older architecture, with its own number of SMs."""
        if arch > self.arch:
            raise ValueError(f"{self.name} cannot run code for sm_{arch}")
        return replace(self, arch=arch, name=f"{self.name} as sm_{arch}", is_stand_in=True)

    @property
    def _card(self) -> _Card:
        return _CARDS[max(arch for arch in _CARDS if arch <= self.arch)]

    @property
    def shared_memory(self) -> int:
        """Returns the bytes of shared memory that one CTA may have."""
        return self._card.shared_kibibytes * 1024

    @property
    def bytes_per_second(self) -> float:
        """Returns the published bandwidth of a common card of this architecture, scaled by SMs."""
        return self._card.gigabytes_per_second * 1e9 * self.sm_count / self._card.sm_count

    @property
    def hertz(self) -> float:
        return self._card.gigahertz * 1e9

    @property
    def flops(self) -> float:
        """Returns that card's published rate on 16-bit tensor cores, scaled to this SM count."""
        return self._card.teraflops * 1e12 * self.sm_count / self._card.sm_count

    @property
    def target(self) -> str:
        """Returns the nvcc target. Plain sm_100 and sm_120 lack the FP4 instructions."""
        if self.is_stand_in:
            return f"compute_{self.arch}"
        if self.arch == 90:
            return "sm_90a"
        if self.arch // 10 in (10, 11, 12) and self.arch != _OLD_THOR:
            return f"sm_{self.arch // 10 * 10}f"
        # An unknown architecture gets PTX, which the driver compiles for any later GPU.
        return f"sm_{self.arch}" if self.arch in TYPICAL_SM_COUNT else "compute_80"

    @property
    def has_cutlass_fp4(self) -> bool:
        """Returns whether our block-scaled CUTLASS kernels are built for this GPU."""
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


# The benchmark and the tests put a GPU here, for a device to pose as.
STAND_INS: dict[torch.device, Gpu] = {}


def gpu_of(device: torch.device) -> Gpu | None:
    """Returns the device's GPU, or None unless it is an NVIDIA GPU that our kernels run on."""
    if device.type == "cuda" and device.index is None:
        device = default_device()
    return STAND_INS.get(device) or _describe(device)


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
    """Returns a function like torch.empty, which takes a third of the time on the current GPU."""
    plain = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return plain
    strides, index = contiguous_strides(shape), device.index
    return lambda: (
        empty_on_current_gpu(shape, strides, dtype) if current_device() == index else plain()
    )
