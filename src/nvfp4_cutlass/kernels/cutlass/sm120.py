"""CUTLASS's block-scaled GEMM for RTX 50, RTX PRO and DGX Spark; see cpp/sm120.cuh."""

from .adapter import Config
from .block_scaled import BlockScaled

SM120 = BlockScaled(
    arch=120,
    outputs_per_clock=8,
    # A tile of 256x128 would spill registers.
    configs=[
        Config("mma_128x128x128", rows=128, tokens=128, depth=128),
        Config("mma_128x128x256", rows=128, tokens=128, depth=256),
        Config("mma_128x128x128_split2", rows=128, tokens=128, depth=128, splits=2),
        Config("mma_128x128x128_split4", rows=128, tokens=128, depth=128, splits=4),
    ],
)
