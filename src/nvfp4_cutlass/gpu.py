"""Ties built kernels to torch's devices and streams."""

import functools
import math
import re
import struct
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from . import jit
from .errors import NoCompilerError, PerformanceWarning

# The architectures that have a build target, with the SM count of a common card of each.
TYPICAL_SM_COUNT = {80: 108, 86: 84, 89: 128, 90: 132, 100: 148, 103: 148, 120: 170, 121: 48}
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
        if self.arch // 10 in (10, 12):
            return f"sm_{self.arch // 10 * 10}f"
        # What we do not know gets PTX, which the driver compiles for any later GPU.
        return f"sm_{self.arch}" if self.arch in TYPICAL_SM_COUNT else "compute_80"


def named_gpu(arch: str, sm_count: int | None = None) -> Gpu:
    match = re.fullmatch(r"sm_(\d+)[af]?", arch) if isinstance(arch, str) else None
    if not match or int(match[1]) not in TYPICAL_SM_COUNT:
        known = ", ".join(f"sm_{number}" for number in TYPICAL_SM_COUNT)
        raise ValueError(f"arch must be one of {known}, got {arch!r}")
    return Gpu(int(match[1]), sm_count or TYPICAL_SM_COUNT[int(match[1])])


@functools.cache
def _gpu_at(index: int) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    return Gpu(
        properties.major * 10 + properties.minor, properties.multi_processor_count, properties.name
    )


def gpu_of(device: torch.device) -> Gpu | None:
    """None unless the device is an NVIDIA GPU that our kernels run on."""
    if device.type != "cuda" or torch.version.hip:
        return None
    gpu = _gpu_at(torch.cuda.current_device() if device.index is None else device.index)
    return gpu if gpu.arch >= OLDEST_ARCH else None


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
    strides, index = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), device.index
    quick = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    current_device = torch._C._cuda_getDevice
    return lambda: quick(shape, strides, dtype) if current_device() == index else plain()


@dataclass(frozen=True)
class Kernel:
    """An entry point in cpp/. `fields` is its argument struct, less the Queue that ends it."""

    name: str
    header: str
    args_type: str
    entry: str
    fields: str
    uses_cutlass: bool = False
    build_gigabytes: int = 1

    def spec(self, target: str) -> jit.BuildSpec:
        source = (
            f'#include "{self.header}"\n'
            f"using namespace nvfp4;\nNVFP4_EXPORT({self.args_type}, {self.entry})\n"
        )
        return jit.BuildSpec(self.name, source, target, self.uses_cutlass, self.build_gigabytes)

    def on(self, device: torch.device) -> Callable[..., None]:
        """A function that takes the fields and launches on the device's current stream."""
        gpu = gpu_of(device)
        assert gpu is not None
        return _launcher(self, device.index, gpu)

    def if_usable(self, device: torch.device) -> Callable[..., None] | None:
        """As on(), but None where the caller has to make do without this kernel."""
        gpu = gpu_of(device)
        return None if gpu is None else _launcher_or_warning(self, device.index, gpu)


_warned_of_no_compiler = False


@functools.cache
def _launcher_or_warning(kernel: Kernel, index: int, gpu: Gpu) -> Callable[..., None] | None:
    global _warned_of_no_compiler
    try:
        return _launcher(kernel, index, gpu)
    except NoCompilerError as error:
        if not _warned_of_no_compiler:
            _warned_of_no_compiler = True
            warnings.warn(f"using slower code, because {error}", PerformanceWarning, stacklevel=2)
        return None


@functools.cache
def _launcher(kernel: Kernel, index: int, gpu: Gpu) -> Callable[..., None]:
    layout = struct.Struct(kernel.fields + "Pii")
    call, pack, sm_count = jit.load(kernel.spec(gpu.target), layout.size), layout.pack, gpu.sm_count
    # torch.cuda's public versions of these cost several microseconds.
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(*fields: object) -> None:
        args = pack(*fields, current_stream(index), index, sm_count)
        if current_device() == index:
            call(args)
        else:
            with torch.cuda.device(index):
                call(args)

    return launch
