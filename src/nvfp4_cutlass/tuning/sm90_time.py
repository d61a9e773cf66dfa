"""An estimate of an sm90 configuration's time, in microseconds.

The constants were fitted to times on an H100, over 21 layers and M from 2 to 4096.
"""

from ..gpu import Gpu
from ..kernels.call import Problem
from ..kernels.config import Config
from ..kernels.sm90 import CHUNK, STREAMED

# By (weight rows, prepared), then by tokens: an SM's time for one chunk of such a tile.
_CHUNK_TIMES = {
    (64, False): {
        8: 0.36, 16: 0.38, 24: 0.41, 32: 0.44, 48: 0.57, 64: 0.65, 80: 0.75, 96: 0.81, 112: 0.86,
        128: 0.92, 144: 0.99, 176: 1.09, 208: 1.18, 256: 1.35,
    },
    (128, False): {
        8: 0.63, 16: 0.67, 24: 0.76, 32: 0.76, 48: 0.87, 64: 0.99, 112: 1.48, 144: 1.65, 176: 1.80,
        192: 1.88, 208: 1.94, 224: 2.04, 240: 2.16, 256: 2.31,
    },
    (64, True): {
        48: 0.44, 64: 0.53, 96: 0.66, 128: 0.79, 144: 0.80, 208: 1.12,
    },
    (128, True): {
        80: 1.02, 96: 1.13, 112: 1.21, 128: 1.29, 144: 1.37, 160: 1.48, 176: 1.61, 208: 1.88,
        224: 2.01, 256: 2.27,
    },
}  # fmt: skip
_BYTES_PER_MICROSECOND = 2.61e6
_FLOP_PER_MICROSECOND = 956e6
_START = 1.7


def estimate(config: Config, p: Problem, gpu: Gpu) -> float:
    rows, tokens, split = config.rows, config.tokens, max(1, config.k_split)
    tiles = p.batch * -(-p.n // rows) * -(-p.m // tokens)
    chunks, sums = -(-p.k // CHUNK), rows * tokens / 1024
    chunk_time = _CHUNK_TIMES[rows, config.prepared][tokens]
    if p.activations == "nvfp4" and not config.prepared:
        chunk_time *= 1 + 0.67 * tokens / rows  # every block decodes its tokens

    # A cluster lies within one group of SMs, so larger ones leave some idle.
    sms = gpu.sm_count if split <= 2 else gpu.sm_count - 5 * split
    waves = -(-tiles // max(1, sms // split))
    busy, extra = waves * -(-chunks // split) * chunk_time, waves * 0.076 * sums
    if split > 1:
        extra += waves * (0.18 * (split + 1) + 0.067 * sums) + (waves - 1) * 1.2
    elif config.k_split == STREAMED:
        busy = -(-tiles * chunks // sms) * chunk_time
        extra += 0.51 + 0.15 * sums + 0.56 * min(sms / tiles, chunks)
        if tokens > 2 * rows:
            busy *= 1.08  # L2 is slow to feed such tiles unless many read the same activations
    if config.prepared:
        extra += 2.16 + p.batch * p.m * p.k * (0.56e-6 if p.activations == "nvfp4" else 0.95e-6)

    # However well the work is spread, memory and the power limit set a floor, and slow it nearby.
    floor = max(
        p.batch * p.n * p.k * 9 / 16 / _BYTES_PER_MICROSECOND,
        2 * tiles * rows * tokens * p.k / _FLOP_PER_MICROSECOND,
    )
    return _START + extra + float((busy**6 + floor**6) ** (1 / 6))
