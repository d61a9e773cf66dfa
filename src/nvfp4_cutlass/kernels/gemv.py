"""One token at a time; see cpp/gemv.cuh."""

from ..gpu import Kernel
from . import abi
from .backend import SingleKernelBackend
from .config import Config


class Gemv(SingleKernelBackend):
    def kernel(self, config: Config, activations: str) -> Kernel:
        return abi.gemm_kernel(
            f"gemv-{activations}", "gemv.cuh", f"gemv::run<{abi.CPP_TYPES[activations]}>"
        )


GEMV = Gemv("gemv", [Config(f"4x1_warps{w}", 4, 1, w) for w in (8, 16, 32)])
