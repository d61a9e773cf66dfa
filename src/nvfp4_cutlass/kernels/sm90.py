"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

from ..gpu import Gpu, Kernel
from . import abi
from .backend import Config, SingleKernelBackend
from .call import Problem


class Sm90(SingleKernelBackend):
    name = "sm90"
    code_alignment = 16
    scale_alignment = 4

    def __init__(self) -> None:
        super().__init__([Config("128x128", 128, 128, 1)])

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu is None or gpu.arch != 90:
            return "needs tensors on a Hopper GPU (sm_90)"
        if problem.k % 64:
            return f"needs K to be a multiple of 64, got {problem.k}"
        return super().refusal(problem, gpu)

    def kernel(self, config: Config, activations: str) -> Kernel:
        input_type = abi.CPP_INPUT_TYPES[activations]
        return abi.gemm_kernel(
            f"sm90-{activations}-{config.rows}x{config.tokens}",
            "sm90.cuh",
            f"sm90::run<sm90::Config<{input_type}, {config.rows}, {config.tokens}, false>>",
            uses_cutlass=True,
        )
