"""CUTLASS's grouped block-scaled GEMM for B200 and B300; see cpp/sm100_grouped.cuh."""

from .block_scaled_grouped import BlockScaledGrouped, Config
from .sm100 import SM100

SM100_GROUPED = BlockScaledGrouped(
    SM100,
    [
        Config("1sm_128x64_swapped_grouped", rows=128, tokens=64, depth=256, swapped=True),
        Config("1sm_128x128_grouped", rows=128, tokens=128, depth=256),
        Config("2sm_256x256_grouped", rows=256, tokens=256, depth=256, cluster=(2, 1)),
    ],
)
