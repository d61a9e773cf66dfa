"""CUTLASS's block-scaled GEMMs for RTX 50, RTX PRO and DGX Spark; see cpp/adapter/sm120.cuh.

A name such as mma_128x128x256_split2 gives CUTLASS's tile and split-K.
"""

import re

from . import block_scaled_grouped, wrapper
from .block_scaled import BlockScaled, check_rule, splits_in
from .block_scaled_grouped import BlockScaledGrouped

_TILE = r"mma_(?P<tile>\d+x\d+x\d+)(?P<cluster>_c\d+x\d+)?"
_LEGAL_TILES = ("128x128x128", "128x128x256", "256x128x128")


def _tile(match: re.Match[str]) -> tuple[int, int, int]:
    """Returns the weight rows, the tokens and the depth."""
    name, legal = match.string, ", ".join(_LEGAL_TILES)
    check_rule(name, match["tile"] in _LEGAL_TILES, f"the tile must be one of {legal}")
    check_rule(name, not match["cluster"], "sm_120 has no multicast, so it takes no cluster")
    m, n, k = map(int, match["tile"].split("x"))
    return n, m, k


def _parse(name: str) -> wrapper.Config | None:
    match = re.fullmatch(_TILE + r"(?:_split(?P<split>\d{1,4}))?", name)
    return match and wrapper.Config(name, *_tile(match), splits=splits_in(name, match["split"]))


def _parse_grouped(name: str) -> block_scaled_grouped.Config | None:
    match = re.fullmatch(_TILE + "_grouped", name)
    return match and block_scaled_grouped.Config(name, *_tile(match))


# The 256x128 tile spills registers, so selection leaves it out.
SM120 = BlockScaled(
    arch=120,
    outputs_per_clock=8,
    parse=_parse,
    names="mma_128x128x128 mma_128x128x256 mma_128x128x128_split2 mma_128x128x128_split4",
)
SM120_GROUPED = BlockScaledGrouped(SM120, _parse_grouped, "mma_128x128x128_grouped")
