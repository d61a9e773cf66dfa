"""CUTLASS's block-scaled GEMM for B200 and B300; see cpp/sm100.cuh."""

from .adapter import Config
from .block_scaled import BlockScaled


def _config(m: int, n: int, cluster: tuple[int, int], swapped: bool, split: int = 1) -> Config:
    """m x n is CUTLASS's tile. Swapped, the weights lie along m."""
    name = f"{m // 128}sm_{m}x{n}_c{cluster[0]}x{cluster[1]}"
    name += "_swapped" * swapped + f"_split{split}" * (split > 1)
    rows, tokens = (m, n) if swapped else (n, m)
    return Config(name, rows, tokens, depth=256, swapped=swapped, splits=split, cluster=cluster)


SM100 = BlockScaled(
    arch=100,
    outputs_per_clock=64,
    configs=[
        _config(128, 64, (1, 1), swapped=True),
        _config(128, 64, (1, 2), swapped=True),
        _config(128, 64, (1, 1), swapped=True, split=2),
        _config(128, 64, (1, 1), swapped=True, split=4),
        _config(256, 128, (2, 1), swapped=True),
        _config(256, 128, (4, 1), swapped=True),
        _config(128, 128, (1, 1), swapped=False),
        _config(128, 128, (2, 2), swapped=False),
        _config(256, 128, (2, 1), swapped=False),
        _config(256, 128, (2, 2), swapped=False),
        _config(256, 256, (2, 1), swapped=False),
        _config(256, 256, (2, 2), swapped=False),
        _config(256, 256, (2, 4), swapped=False),
    ],
)
