"""A few tokens at a time, on mma.sync; see cpp/small_batch.cuh."""

from ..gpu import Kernel
from . import abi
from .backend import Config, SingleKernelBackend


class SmallBatch(SingleKernelBackend):
    name = "small_batch"

    def __init__(self) -> None:
        super().__init__([Config("32x8_warps8", 32, 8, 8)])

    def kernel(self, config: Config, activations: str) -> Kernel:
        input_type = abi.CPP_INPUT_TYPES[activations]
        return abi.gemm_kernel(
            f"small_batch-{activations}-{config.rows}x{config.tokens}",
            "small_batch.cuh",
            f"small_batch::run<{input_type}, {config.rows}, {config.tokens}, true>",
        )
