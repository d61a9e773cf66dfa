"""Makes the CPU pass for a GPU, so that calls are planned, packed and run without one.

The emulator executes the real kernels. Only those that use wgmma, and torch's own GPU products,
have stand-ins.
"""

import ctypes
import math

import pytest
import torch

from nvfp4_cutlass import jit
from nvfp4_cutlass.dispatch import first_use
from nvfp4_cutlass.kernels.base import abi
from nvfp4_cutlass.kernels.cutlass import dense
from nvfp4_cutlass.kernels.elementwise import finish_fusion, finish_sums
from nvfp4_cutlass.kernels.fallback import scaled_mm
from nvfp4_cutlass.runtime import device, plan, planner
from nvfp4_cutlass.runtime.kernel import Kernel
from tests.support import pretend_wgmma
from tests.support.emulator import builds, cpu
from tests.support.kernel_limits import check_product
from tests.support.oracle import block, values_of
from tests.support.pretend_memory import memory

WORKSPACE_BYTES = 4096
_EPILOGUES = (finish_sums.KERNEL, finish_fusion.KERNEL)


def unblock(blocked, shape):
    places = block(torch.arange(math.prod(shape)).view(shape), padding=-1)
    return blocked[places >= 0][places[places >= 0].argsort()].view(shape)


class PretendGpu:
    """`launches` names each kernel that was launched, and `built` each that was loaded or built.

    With `computes` off, arguments are checked and nothing is compiled or run. With `runs_kernels`
    off, a library's own host code runs, and its launches are only checked. A test that reaches a
    kernel for which `may_build` is false is skipped.
    """

    def __init__(self, monkeypatch, arch, sm_count=None, may_build=lambda kernel: True):
        self.device, self.gpu = torch.device("cpu"), device.named_gpu(f"sm_{arch}", sm_count)
        self.launches, self.built, self.runs_kernels = [], set(), True
        # A test may put a library with a planted error here, under the kernel's name.
        self.libraries = {}
        self._computes, self._may_build, self._tensors = True, may_build, ()
        monkeypatch.setattr(device, "_describe", lambda d: self.gpu if d.type == "cpu" else None)
        monkeypatch.setattr(first_use, "TESTED_ARCHS", {arch})
        monkeypatch.setattr(planner, "_plans", type(planner._plans)())
        monkeypatch.setattr(Kernel, "load", lambda kernel, on: self.load(kernel))
        monkeypatch.setattr(Kernel, "is_usable", lambda kernel, on: bool(self.load(kernel)))
        monkeypatch.setattr(jit, "ensure_built", lambda s: self.built.update(x.name for x in s))
        link = plan._Linker._launch
        monkeypatch.setattr(
            plan._Linker, "_launch", lambda *args: self._noting_tensors(link(*args))
        )
        monkeypatch.setattr(dense, "_multiply_with_cublas", self.cublas)
        monkeypatch.setattr(scaled_mm, "nvfp4_scaled_mm", self.cublaslt)

    @property
    def computes(self):
        return self._computes

    @computes.setter
    def computes(self, value):
        if value and not self._computes:
            planner.forget_plans()  # Their workspaces have a made-up size.
        self._computes = value

    def _noting_tensors(self, launch):
        """The emulator lets a kernel touch only the tensors of its own call."""

        def noting(values, tensors):
            self._tensors = tensors
            try:
                launch(values, tensors)
            finally:
                self._tensors = ()

        return noting

    def load(self, kernel):
        self.built.add(kernel.name)
        return lambda packed: self.enter(kernel, packed)

    def enter(self, kernel, packed):
        assert len(packed) == ctypes.sizeof(kernel.args)
        name, args = kernel.name, kernel.args.from_buffer_copy(packed)
        assert args.queue.sm_count == self.gpu.sm_count
        is_product = isinstance(args, abi.GemmArgs) and kernel not in _EPILOGUES
        wants_workspace = is_product and check_product(name, args)
        question = getattr(args, "workspace_bytes_wanted", None)
        if not question:
            self.launches.append(name)
        stand_in = pretend_wgmma.BY_FAMILY.get(name.partition("-")[0])
        if self.computes and not stand_in:
            library = self.libraries.get(name) or self._library(kernel)
            return library.launch(packed, self.gpu.sm_count, self._tensors, self.runs_kernels)
        if question:
            ctypes.c_int64.from_address(question).value = WORKSPACE_BYTES * wants_workspace
        elif self.computes:
            if wants_workspace:  # This comes first, so that any operand that it overlaps is spoilt.
                memory(args.workspace, (WORKSPACE_BYTES,)).fill_(0xFF)
            stand_in(name, args)
        return None

    def _library(self, kernel):
        if reason := builds.why_unavailable():
            pytest.skip(reason)
        if not self._may_build(kernel):
            pytest.skip("needs a CUTLASS kernel outside the sample: run `make test-blackwell`")
        return cpu.load(kernel.spec(self.gpu.target))

    def cublas(self, a, b, sums):
        if self.computes:
            sums.copy_(a.double() @ b.double().mT)

    def cublaslt(self, a, b, a_scales, b_scales, out):
        # torch's own checks of shapes, strides and types, then the product by its definition.
        torch._scaled_mm(*(t.to("meta") for t in (a, b, a_scales, b_scales)), out_dtype=out.dtype)
        assert a.is_contiguous() and b.T.is_contiguous()

        def decoded(data, scales):
            rows, blocks = len(data), data.shape[1] // 8
            linear = unblock(scales.view(torch.uint8), (rows, blocks + -blocks % 4))
            assert not linear[:, blocks:].any()  # the last MMA reads the padding
            return values_of(data.view(torch.uint8), linear[:, :blocks])

        self.launches.append("cublaslt")
        out.copy_(decoded(a, a_scales) @ decoded(b.T, b_scales).T)
