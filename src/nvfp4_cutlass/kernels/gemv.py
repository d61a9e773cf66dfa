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


GEMV = Gemv(
    "gemv",
    [
        Config(f"warps{block}_of_{sm}", 4, 1, block, prefetch_steps=steps, warps_per_sm=sm)
        for block, sm, steps in ((16, 32, 1), (8, 32, 1), (16, 16, 2))
    ],
)
