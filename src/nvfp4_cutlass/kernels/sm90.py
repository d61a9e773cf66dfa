"""Many tokens on Hopper, with wgmma; see cpp/sm90.cuh."""

from ..gpu import Gpu, Kernel
from . import abi
from .backend import SingleKernelBackend
from .call import Problem
from .config import Config

CHUNK = 256  # values of K in one step of the main loop
# (weight rows, tokens): the ways to split K
_TILES = {
    (128, 16): (1, 2, 4, 8),
    (128, 32): (1, 2, 4, 8),
    (128, 64): (1, 2, 4),
    (128, 128): (1, 2, 4),
    (128, 256): (1, 2),
}
_MOST_DECODED_TOKENS = 128  # wider tiles of NVFP4 activations do not fit shared memory
_MOST_TRANSPOSED_TOKENS = 32


class Sm90(SingleKernelBackend):
    code_alignment = 16
    scale_alignment = 4

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu is None or gpu.arch != 90:
            return "needs tensors on a Hopper GPU (sm_90)"
        if problem.k % 64:
            return f"needs K to be a multiple of 64, got {problem.k}"
        return super().refusal(problem, gpu)

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        return [
            config
            for config in self.configs.values()
            if (config.k_split - 1) * CHUNK < problem.k
            and (problem.activations != "nvfp4" or config.tokens <= _MOST_DECODED_TOKENS)
        ]

    def kernel(self, config: Config, activations: str) -> Kernel:
        transposes = int(config.tokens <= _MOST_TRANSPOSED_TOKENS)
        parameters = f"{abi.CPP_TYPES[activations]}, {config.rows}, {config.tokens}, {transposes}"
        return abi.gemm_kernel(
            f"sm90-{activations}-{config.rows}x{config.tokens}",
            "sm90.cuh",
            f"sm90::run<sm90::Config<{parameters}>>",
            uses_cutlass=True,
        )


SM90 = Sm90(
    "sm90",
    [
        Config(
            f"{rows}x{tokens}" + f"_split{split}" * (split > 1),
            rows,
            tokens,
            split,
            prefetch_steps=4,
        )
        for (rows, tokens), splits in _TILES.items()
        for split in splits
    ],
)
