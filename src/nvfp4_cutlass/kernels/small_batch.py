"""A few tokens at a time, on mma.sync; see cpp/small_batch.cuh."""

from ..gpu import Kernel
from . import abi
from .backend import SingleKernelBackend
from .config import Config

# (weight rows, tokens): the numbers of warps that share K
_TILES = {(16, 8): (4, 8, 16), (32, 8): (4, 8, 16), (32, 16): (4, 8), (32, 32): (4, 8)}


class SmallBatch(SingleKernelBackend):
    def kernel(self, config: Config, activations: str) -> Kernel:
        input_type = abi.CPP_TYPES[activations]
        return abi.gemm_kernel(
            f"small_batch-{activations}-{config.rows}x{config.tokens}",
            "small_batch.cuh",
            f"small_batch::run<{input_type}, {config.rows}, {config.tokens}>",
        )


SMALL_BATCH = SmallBatch(
    "small_batch",
    [
        Config(f"{rows}x{tokens}_warps{warps}", rows, tokens, warps)
        for (rows, tokens), counts in _TILES.items()
        for warps in counts
    ],
)
