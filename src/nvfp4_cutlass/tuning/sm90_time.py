"""An estimate of an sm90 configuration's time, in microseconds.

The constants were fitted to times on an H100, over 14 layers and M from 1 to 4096.
"""

from ..gpu import Gpu
from ..kernels.call import Problem
from ..kernels.config import Config
from ..kernels.sm90 import CHUNK, STREAMED

# Tokens of a tile: an SM's time for one chunk of it, with 64 rows and with 128.
_CHUNK_TIMES = {
    8: (0.35, 0.60), 16: (0.38, 0.65), 32: (0.44, 0.76), 48: (0.59, 0.89), 64: (0.66, 1.01),
    96: (0.87, 1.40), 128: (0.92, 1.58), 160: (1.15, 1.77), 192: (1.24, 1.88), 224: (1.27, 2.14),
    256: (1.30, 2.19),
}  # fmt: skip
_PREPARED_CHUNK_TIMES = {
    64: (0.56, 0.89), 96: (0.77, 1.16), 128: (0.78, 1.31), 192: (1.25, 1.79), 256: (1.33, 2.17),
}  # fmt: skip
_BYTES_PER_MICROSECOND = 2.75e6
_FLOP_PER_MICROSECOND = 850e6
_START = 1.75


def estimate(config: Config, p: Problem, gpu: Gpu) -> float:
    rows, tokens, split = config.rows, config.tokens, max(1, config.k_split)
    tiles = p.batch * -(-p.n // rows) * -(-p.m // tokens)
    chunks, sums = -(-p.k // CHUNK), rows * tokens / 1024
    chunk_time = (_PREPARED_CHUNK_TIMES if config.prepared else _CHUNK_TIMES)[tokens][rows // 128]
    if p.activations == "nvfp4" and not config.prepared:
        chunk_time *= 1 + 0.49 * tokens / rows  # every block decodes its tokens

    # A cluster lies within one group of SMs, so larger ones leave some idle.
    sms = gpu.sm_count if split <= 2 else gpu.sm_count - 5 * split
    waves = -(-tiles // max(1, sms // split))
    busy, extra = waves * -(-chunks // split) * chunk_time, waves * 0.056 * sums
    if split > 1:
        extra += waves * (0.55 + 0.08 * sums) + (waves - 1) * _START
    elif config.k_split == STREAMED:
        busy = -(-tiles * chunks // sms) * chunk_time
        extra += 1.04 + 0.22 * sums + 0.4 * min(sms / tiles, chunks)
    if tokens > 2 * rows and (config.k_split == STREAMED or p.m > 2 * tokens):
        busy *= 1.25  # L2 cannot feed such tiles unless many read the same activations at once
    if config.prepared:
        extra += 2 + p.batch * p.m * p.k * (0.44e-6 if p.activations == "nvfp4" else 0.68e-6)

    # However well the work is spread, memory and the power limit set a floor, and slow it nearby.
    floor = max(
        p.batch * p.n * p.k * 9 / 16 / _BYTES_PER_MICROSECOND,
        2 * tiles * rows * tokens * p.k / _FLOP_PER_MICROSECOND,
    )
    return _START + extra + float((busy**6 + floor**6) ** (1 / 6))
