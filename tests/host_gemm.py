"""Runs a block-scaled kernel's launch code on the host: see host_gemm.cuh and host_grouped.cuh."""

import ctypes
import dataclasses
from pathlib import Path

import torch

from nvfp4_cutlass import jit

_Sizes = ctypes.POINTER(ctypes.c_uint64)
_Box = ctypes.POINTER(ctypes.c_uint32)
# cuTensorMapEncodeTiled
Encoder = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_uint64, ctypes.c_int, ctypes.c_uint32, ctypes.c_uint64, _Sizes, _Sizes, _Box, _Box),
    *[ctypes.c_int] * 4,
)
PACKED_FP4 = 13  # CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B
ELEMENT_BITS = {0: 8, 1: 16, 6: 16, 7: 32, 9: 16, PACKED_FP4: 4}
SWIZZLE_BYTES = {0: None, 1: 32, 2: 64, 3: 128, 4: 128}  # 4 is 128 bytes in atoms of 32


def broken_tma_rules(where, kind, address, sizes, strides, box, steps, interleave, swizzle):
    """The documented rules of cuTensorMapEncodeTiled that these arguments break."""
    inner_bytes = box[0] * ELEMENT_BITS[kind] / 8
    rules = {
        "the descriptor is 64-byte aligned": where % 64 == 0,
        "the rank is 1 to 5": 1 <= len(sizes) <= 5,
        "there is no interleaving": interleave == 0,
        "the address is 16-byte aligned": address != 0 and address % 16 == 0,
        "sizes are 1 to 2^32": all(1 <= size <= 2**32 for size in sizes),
        "packed FP4 comes in pairs": kind != PACKED_FP4 or sizes[0] % 2 == 0,
        "strides are multiples of 16 below 2^40": all(s % 16 == 0 and s < 2**40 for s in strides),
        "box sizes are 1 to 256": all(1 <= size <= 256 for size in box),
        "the box's rows are multiples of 16 bytes": inner_bytes % 16 == 0,
        "the box's rows fit the swizzle": inner_bytes <= (SWIZZLE_BYTES[swizzle] or inner_bytes),
        "element strides are 1 to 8": all(1 <= step <= 8 for step in steps),
    }
    return [rule for rule, holds in rules.items() if not holds]


def spec_for(kernel, gpu):
    """The product's own source and flags, followed by the host functions."""
    spec = kernel.spec(gpu.target)
    own = "host_grouped.cuh" if "grouped" in kernel.name else "host_gemm.cuh"
    extra = Path(__file__).with_name(own).read_text()
    source = f"{spec.source}using Built = {kernel.entry.removesuffix('::run')};\n{extra}"
    return dataclasses.replace(spec, name=f"host-{spec.name}", source=source)


class HostGemm:
    def __init__(self, kernel, gpu):
        (self.path,) = jit.ensure_built([spec_for(kernel, gpu)])
        self.library = ctypes.CDLL(str(self.path))
        self.library.host_launch.restype = ctypes.c_char_p
        self.library.host_launch.argtypes = [ctypes.c_char_p, Encoder, ctypes.c_bool]
        self.descriptors, self.broken_rules = 0, []
        self._is_grouped = "grouped" in kernel.name

    def launch(self, packed, computes):
        return self.library.host_launch(packed, Encoder(self._encode), computes)

    def _encode(self, where, kind, rank, address, sizes, strides, box, steps, *modes):
        self.broken_rules = ["the check itself raised"]  # ctypes would swallow the exception
        arrays = (sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank])
        if self._is_grouped and not address:  # the kernel puts in each group's own
            address = 16
        self.broken_rules = broken_tma_rules(where, kind, address, *arrays, *modes[:2])
        self.descriptors += not self.broken_rules
        return 1 if self.broken_rules else 0

    def scale_offsets(self, *shape):
        offsets = torch.empty(2, *shape, dtype=torch.int64)
        self.library.host_scale_offsets(*shape, ctypes.c_void_p(offsets.data_ptr()))
        return offsets


def on_the_host(build, pretend):
    """On a pretend GPU, the build's own launch code takes the place of its stand-in."""
    host, gpu = HostGemm(build.kernel, build.gpu), pretend(build.gpu.arch)
    stand_in = gpu.enter

    def enter(kernel, packed):
        if kernel == build.kernel:
            return host.launch(packed, gpu.computes)
        # Only a layer's other product may need another build.
        assert "grouped" in build.family or not kernel.name.startswith(build.family)
        return stand_in(kernel, packed)

    gpu.enter, host.gpu = enter, gpu
    return host
