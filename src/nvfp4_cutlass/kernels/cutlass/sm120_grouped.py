"""CUTLASS's grouped block-scaled GEMM for RTX 50, RTX PRO and DGX Spark."""

from .block_scaled_grouped import BlockScaledGrouped, Config
from .sm120 import SM120

# Both sides of a tile are 128 or more here, so swapping the operands would gain nothing.
SM120_GROUPED = BlockScaledGrouped(
    SM120, [Config("mma_128x128x128_grouped", rows=128, tokens=128, depth=128)]
)
