"""CUTLASS's block-scaled GEMMs for B200 and B300, plain and grouped; see cpp/adapter/sm100.cuh.

A name such as 2sm_256x192x128_c2x1_swapped_split2 gives the SMs that share an MMA, CUTLASS's tile
(K is 256 unless given), the cluster, whether the weights lie along the tile's M, and split-K.
"""

import re

from . import block_scaled_grouped, wrapper
from .block_scaled import BlockScaled, check_rule, splits_in
from .block_scaled_grouped import BlockScaledGrouped

_TILE = r"(?P<sms>\d)sm_(?P<m>\d{1,4})x(?P<n>\d{1,4})(?:x(?P<k>\d{1,4}))?"
_PLAIN = _TILE + r"_c(?P<x>\d\d?)x(?P<y>\d\d?)(?P<swapped>_swapped)?(?:_split(?P<split>\d{1,4}))?"
_GROUPED = _TILE + r"(?P<swapped>_swapped)?_grouped"


def _tile(match: re.Match[str]) -> tuple[int, int, int, bool]:
    """Returns the weight rows, the tokens, the depth, and whether the operands are swapped."""
    name, m, n, k = match.string, int(match["m"]), int(match["n"]), int(match["k"] or 256)
    is_paired = (match["sms"], m) in (("1", 128), ("2", 256))
    check_rule(name, is_paired, "the tile's M must be 128 with 1sm, or 256 with 2sm")
    check_rule(name, n in (64, 128, 192, 256), "the tile's N must be 64, 128, 192 or 256")
    check_rule(name, k in (128, 256), "the tile's K must be 128 or 256")
    return (m, n, k, True) if match["swapped"] else (n, m, k, False)


def _parse(name: str) -> wrapper.Config | None:
    if not (match := re.fullmatch(_PLAIN, name)):
        return None
    tile, cluster = _tile(match), (int(match["x"]), int(match["y"]))
    check_rule(name, set(cluster) <= {1, 2, 4}, "each side of the cluster must be 1, 2 or 4")
    check_rule(name, cluster[0] % int(match["sms"]) == 0, "with 2sm, the cluster's M must be even")
    return wrapper.Config(name, *tile, splits_in(name, match["split"]), cluster)


def _parse_grouped(name: str) -> block_scaled_grouped.Config | None:
    match = re.fullmatch(_GROUPED, name)
    return match and block_scaled_grouped.Config(name, *_tile(match), 1, (int(match["sms"]), 1))


SM100 = BlockScaled(
    arch=100,
    outputs_per_clock=64,
    parse=_parse,
    names="""
        1sm_128x64_c1x1_swapped 1sm_128x64_c1x2_swapped
        1sm_128x64_c1x1_swapped_split2 1sm_128x64_c1x1_swapped_split4
        2sm_256x128_c2x1_swapped 2sm_256x128_c4x1_swapped
        1sm_128x128_c1x1 1sm_128x128_c2x2 2sm_256x128_c2x1 2sm_256x128_c2x2
        2sm_256x256_c2x1 2sm_256x256_c2x2 2sm_256x256_c2x4
    """,
)
SM100_GROUPED = BlockScaledGrouped(
    SM100, _parse_grouped, "1sm_128x64_swapped_grouped 1sm_128x128_grouped 2sm_256x256_grouped"
)
