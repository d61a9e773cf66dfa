"""CUTLASS's block-scaled GEMMs for RTX 50, RTX PRO and DGX Spark; see cpp/adapter/sm120.cuh.

A name such as mma_128x128x256_split2 gives CUTLASS's tile and split-K.
"""

import re

from .block_scaled import BlockScaled, check_rule, splits_in
from .block_scaled_grouped import BlockScaledGrouped
from .wrapper import Config

_NAME = r"mma_(?P<tile>\d+x\d+x\d+)(?P<cluster>_c\d+x\d+)?(?:_split(?P<split>\d{1,4})|_grouped)?"
_LEGAL_TILES = ("128x128x128", "128x128x256", "256x128x128")


def _parse(name: str) -> Config | None:
    if not (match := re.fullmatch(_NAME, name)):
        return None
    legal = ", ".join(_LEGAL_TILES)
    check_rule(name, match["tile"] in _LEGAL_TILES, f"the tile must be one of {legal}")
    check_rule(name, not match["cluster"], "sm_120 has no multicast, so it takes no cluster")
    m, n, k = map(int, match["tile"].split("x"))
    return Config(name, rows=n, tokens=m, depth=k, splits=splits_in(name, match["split"]))


# The 256x128 tile spills registers, so selection leaves it out.
SM120 = BlockScaled(
    arch=120,
    outputs_per_clock=8,
    parse=_parse,
    names="mma_128x128x128 mma_128x128x256 mma_128x128x128_split2 mma_128x128x128_split4",
)
SM120_GROUPED = BlockScaledGrouped(SM120, "mma_128x128x128_grouped")
