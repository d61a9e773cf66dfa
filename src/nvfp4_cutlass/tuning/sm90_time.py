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
        8: 0.37, 16: 0.39, 24: 0.40, 32: 0.44, 48: 0.58, 64: 0.65, 80: 0.75, 96: 0.81, 112: 0.89,
        128: 0.93, 144: 1.04, 176: 1.12, 208: 1.30, 256: 1.42,
    },
    (128, False): {
        8: 0.66, 16: 0.68, 24: 0.76, 32: 0.78, 48: 0.90, 64: 1.01, 112: 1.48, 144: 1.67, 176: 1.83,
        192: 1.95, 208: 2.05, 224: 2.19, 240: 2.27, 256: 2.38,
    },
    (64, True): {
        48: 0.45, 64: 0.54, 96: 0.65, 128: 0.80, 144: 0.86, 208: 1.15,
    },
    (128, True): {
        80: 1.03, 96: 1.15, 112: 1.24, 128: 1.35, 144: 1.45, 160: 1.56, 176: 1.70, 208: 1.99,
        224: 2.18, 256: 2.45,
    },
}  # fmt: skip
_BYTES_PER_MICROSECOND = 2.66e6
_START = 1.35


def estimate(config: Config, p: Problem, gpu: Gpu) -> float:
    rows, tokens, split = config.rows, config.tokens, max(1, config.k_split)
    tiles = p.batch * -(-p.n // rows) * -(-p.m // tokens)
    chunks, sums = -(-p.k // CHUNK), rows * tokens / 1024
    chunk_time = _CHUNK_TIMES[rows, config.prepared][tokens]
    if p.activations == "nvfp4" and not config.prepared:
        chunk_time *= 1 + 0.62 * tokens / rows  # every block decodes its tokens

    # A cluster lies within one group of SMs, so larger ones leave some idle.
    sms = gpu.sm_count if split <= 2 else gpu.sm_count - 5 * split
    waves = -(-tiles // max(1, sms // split))
    busy, extra = waves * -(-chunks // split) * chunk_time, waves * 0.081 * sums
    if split > 1:
        extra += waves * (0.47 + 0.15 * split + 0.075 * sums) + (waves - 1) * 1.03
    elif config.k_split == STREAMED:
        busy = -(-tiles * chunks // sms) * chunk_time
        extra += 1.01 + 0.083 * sums + 0.45 * min(sms / tiles, chunks)
        extra += 0.0066 * sums * chunks  # blocks out of step along K share fewer reads
    if config.prepared:
        extra += 2.15 + p.batch * p.m * p.k * (0.43e-6 if p.activations == "nvfp4" else 1.0e-6)

    # However well the work is spread, memory sets a floor, and slows it nearby.
    floor = p.batch * p.n * p.k * 9 / 16 / _BYTES_PER_MICROSECOND
    return _START + extra + float((busy**6 + floor**6) ** (1 / 6))
