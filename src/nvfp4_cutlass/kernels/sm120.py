"""CUTLASS's block-scaled GEMM for RTX 50, RTX PRO and DGX Spark; see cpp/sm120.cuh."""

from .adapter import BlockScaledBackend
from .config import Config

SM120 = BlockScaledBackend(
    "sm120",
    family=12,
    # A tile of 256x128 would spill registers.
    configs=[
        Config("mma_128x128x128", rows=128, tokens=128, depth=128),
        Config("mma_128x128x256", rows=128, tokens=128, depth=256),
        Config("mma_128x128x128_split2", rows=128, tokens=128, depth=128, k_split=2),
        Config("mma_128x128x128_split4", rows=128, tokens=128, depth=128, k_split=4),
    ],
)
