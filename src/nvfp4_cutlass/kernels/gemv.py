"""One token at a time; see cpp/gemv.cuh."""

from ..gpu import Kernel
from . import abi
from .backend import SingleKernelBackend
from .config import Config


class Gemv(SingleKernelBackend):
    def kernel(self, config: Config, activations: str) -> Kernel:
        return abi.gemm_kernel(
            f"gemv-{activations}-{config.rows}",
            "gemv.cuh",
            f"gemv::run<{abi.CPP_TYPES[activations]}, {config.rows}, true>",
        )


GEMV = Gemv("gemv", [Config(f"4x1_warps{w}", 4, 1, w, prefetch_steps=2) for w in (1, 2, 4, 8)])
