"""One token at a time; see cpp/gemv.cuh."""

from ..gpu import Kernel
from . import abi
from .backend import Config, SingleKernelBackend


class Gemv(SingleKernelBackend):
    name = "gemv"

    def __init__(self) -> None:
        super().__init__(Config(f"4x1_warps{warps}", 4, 1, warps) for warps in (1, 2, 4, 8))

    def kernel(self, config: Config, activations: str) -> Kernel:
        return abi.gemm_kernel(
            f"gemv-{activations}-{config.rows}",
            "gemv.cuh",
            f"gemv::run<{abi.CPP_INPUT_TYPES[activations]}, {config.rows}, true>",
        )
