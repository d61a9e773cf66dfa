"""An estimate of an sm90 configuration's time, in microseconds.

The constants were fitted to times on an H100, over 1100 problems with M from 2 to 4096.
benchmarks/selection.py tries them on others.
"""

from ..gpu import Gpu
from ..kernels.call import Problem
from ..kernels.config import Config
from ..kernels.sm90 import CHUNK, STREAMED

# By (weight rows, prepared), then by tokens: an SM's time for one chunk of such a tile.
_CHUNK_TIMES = {
    (64, False): {
        8: 0.35, 16: 0.37, 24: 0.39, 32: 0.43, 48: 0.57, 64: 0.64, 80: 0.74, 96: 0.79, 112: 0.84,
        128: 0.89, 144: 0.98, 176: 1.06, 208: 1.20, 256: 1.30,
    },
    (128, False): {
        8: 0.65, 16: 0.69, 24: 0.76, 32: 0.79, 48: 0.88, 64: 0.98, 112: 1.47, 144: 1.63, 176: 1.79,
        192: 1.91, 208: 2.01, 224: 2.12, 240: 2.23, 256: 2.36,
    },
    (64, True): {
        48: 0.43, 64: 0.51, 96: 0.61, 128: 0.74, 144: 0.80, 208: 1.08,
    },
    (128, True): {
        80: 1.00, 96: 1.12, 112: 1.21, 128: 1.31, 144: 1.41, 160: 1.53, 176: 1.68, 208: 1.98,
        224: 2.15, 256: 2.44,
    },
}  # fmt: skip
_BYTES_PER_MICROSECOND = 2.72e6
_START = 1.34


def estimate(config: Config, p: Problem, gpu: Gpu) -> float:
    rows, tokens, split = config.rows, config.tokens, max(1, config.k_split)
    tiles = config.tile_count(p)
    chunks, sums = -(-p.k // CHUNK), rows * tokens / 1024
    chunk_time = _CHUNK_TIMES[rows, config.prepared][tokens]
    if p.activations == "nvfp4" and not config.prepared:
        chunk_time *= 1 + 0.73 * tokens / rows  # every block decodes its tokens

    # A cluster lies within one group of SMs, so larger ones leave some idle.
    sms = gpu.sm_count if split <= 2 else gpu.sm_count - 5 * split
    waves = -(-tiles // max(1, sms // split))
    busy, extra = waves * -(-chunks // split) * chunk_time, waves * (0.29 + 0.07 * sums)
    if split > 1:
        extra += waves * (0.18 + 0.16 * split + 0.086 * sums) + (waves - 1) * 1.21
    elif config.k_split == STREAMED:
        # The longer K is, the fewer blocks read the same part at once, and the slower L2 gets.
        from_l2 = 0.006 * (tokens + 0.55 * rows) * chunks / (chunks + 5.0)
        busy = -(-tiles * chunks // sms) * max(chunk_time, from_l2)
        extra += 0.71 + (0.117 + 0.0045 * chunks) * sums + 0.55 * min(sms / tiles, chunks)
    if config.prepared:
        extra += 2.38 + p.batch * p.m * p.k * (0.5e-6 if p.activations == "nvfp4" else 0.97e-6)

    # However well the work is spread, memory sets a floor, and slows it nearby.
    floor = p.batch * p.n * p.k * 9 / 16 / _BYTES_PER_MICROSECOND
    return _START + extra + float((busy**6 + floor**6) ** (1 / 6))
