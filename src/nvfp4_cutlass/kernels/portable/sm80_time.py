"""An estimate of the sm80 kernel's time, by which it competes with other backends.

Work is counted in an SM's cycles and in bytes, and each GPU's own rates turn those into time. The
constants were fitted on an H200, over the layers of bench.cases.FITTED.
"""

import math

from ...runtime.device import Gpu
from ...runtime.memory import ceil_div
from ..base.call import Problem
from ..elementwise import routing
from .rates import FEWEST_MMA_CYCLES, cycles_per_mma, with_memory
from .sm80_config import Config

_START = 3.04  # microseconds to launch, and for the first stage to arrive
_DECODING_TOKENS = 2.25  # microseconds for the launch that decodes NVFP4 activations
# A CTA that is alone on its SM is this much slower, because nothing fills its waits.
_ALONE = 0.14
_REFILL = 0.22  # If an SM has room for only one CTA, its memory idles this long between two.
_CTA_CYCLES, _STORING_CYCLES = 350, 0.2  # for each CTA, and for each of its sums
# A split tile waits this many microseconds for the flags, and then adds each sum of each sender.
_HANDOVER, _COLLECTING = 1.07, 0.093e-3
_SKIPPED_TOKENS = 16  # A tile that skips absent tokens does so in steps of this many.


def _token_tiles(p: Problem, tokens: int) -> float:
    return routing.expected_tiles(p, tokens) if p.groups else p.batch * ceil_div(p.m, tokens)


def _waves(config: Config, p: Problem, gpu: Gpu) -> tuple[int, int, int]:
    """Returns the busiest SM's whole tiles, its parts of split tiles, and the parts in each."""
    tiles = math.ceil(_token_tiles(p, config.tokens) * ceil_div(p.weight_rows, config.rows))
    whole, rest = divmod(tiles, gpu.sm_count)
    split = min(config.split, ceil_div(p.k, config.depth)) if rest else 1
    return whole, ceil_div(rest * split, gpu.sm_count), split


def _resident_ctas(config: Config, p: Problem, gpu: Gpu) -> int:
    return min(config.ctas_that_fit(2, gpu), sum(_waves(config, p, gpu)[:2]))


def stages_for(config: Config, p: Problem, gpu: Gpu) -> int:
    """Returns the ring's stages. More CTAs on an SM gain more than more stages do."""
    return config.stages_for(_resident_ctas(config, p, gpu), gpu)


def microseconds(config: Config, p: Problem, gpu: Gpu) -> float:
    whole, parts, split = _waves(config, p, gpu)
    steps, tiles = ceil_div(p.k, config.depth), _token_tiles(p, config.tokens)
    all_steps = whole * steps + parts * ceil_div(steps, split)
    longest = steps if whole else ceil_div(steps, split)
    resident = _resident_ctas(config, p, gpu)
    alone = max(longest / all_steps, 1 / resident)

    tokens: float = config.tokens
    if config.skips:
        tokens = min(tokens, _SKIPPED_TOKENS * _token_tiles(p, _SKIPPED_TOKENS) / tiles)
    # A fragment is 16 x 16 weights, and an SM's four tensor cores share a stage's fragments.
    fragments = config.rows * config.depth / 256 / 4
    # Skipping a tile of eight tokens saves half of an MMA's least cycles, as the reads remain.
    issuing = config.fragment_cycles + FEWEST_MMA_CYCLES * (config.tokens + tokens) / 2 / 8
    # A slower tensor core adds its own cycles, but no more waits.
    stalled = (cycles_per_mma(gpu) - FEWEST_MMA_CYCLES) * tokens / 8
    stage = fragments * (issuing * (1 + _ALONE * alone**2) + stalled)
    sums = config.rows * min(config.tokens, p.batch * p.m / tiles)
    cycles = all_steps * stage + (whole + parts) * (_CTA_CYCLES + _STORING_CYCLES * sums)

    extra = _HANDOVER + _COLLECTING * (split - 1) * sums if split > 1 else 0
    extra += _REFILL * (whole + parts - 1) * (resident == 1)
    extra += _DECODING_TOKENS * (p.activations == "nvfp4")
    return _START + extra + with_memory(cycles / gpu.hertz * 1e6, p, gpu)
