"""Which backend and configuration serve a problem, by rule.

First a list of backends by architecture and M; then each backend's configurations, ordered by an
estimate of their time. No rule names a shape.
"""

from collections.abc import Callable

from ..gpu import Gpu
from ..kernels import BACKENDS
from ..kernels.call import Problem
from ..kernels.config import Config
from ..kernels.triton import DOT_SCALED
from . import sm90_time


def preferred_backends(problem: Problem, gpu: Gpu | None) -> list[str]:
    """Best first. Some may refuse the problem. Those after ours need no nvcc."""
    if gpu is None:
        return ["reference"]
    fp4_backend = {10: "sm100", 12: "sm120"}.get(gpu.arch // 10)
    if problem.activations != "nvfp4":
        fp4_backend = None
    if problem.m == 1:
        ours = ["gemv", "small_batch"]
    elif problem.m <= 8 and gpu.arch != 90:
        ours = ["small_batch"]
    else:
        ours = ["sm90"] if gpu.arch == 90 else [fp4_backend] if fp4_backend else []
        ours += ["small_batch", "dense"] if problem.m <= 128 else ["dense", "small_batch"]
    return [*ours, *(["scaled_mm"] if fp4_backend else []), "triton", "reference"]


def ranked_configs(backend: str, problem: Problem, gpu: Gpu | None) -> list[Config]:
    configs = BACKENDS[backend].configs_for(problem, gpu)
    if gpu is None or backend not in _COSTS:
        return configs
    return sorted(configs, key=lambda config: _COSTS[backend](config, problem, gpu))


def plausible_configs(backend: str, problem: Problem, gpu: Gpu) -> list[Config]:
    """ranked_configs, less those that are hopeless and would be slow to time."""
    ranked = ranked_configs(backend, problem, gpu)
    if backend == "sm90":
        most = 1.5 * sm90_time.estimate(ranked[0], problem, gpu)
        return [c for c in ranked if sm90_time.estimate(c, problem, gpu) <= most]
    return [c for c in ranked if problem.m <= 8 * c.tokens or not c.tokens or c.tokens >= 128]


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _gemv_cost(config: Config, p: Problem, gpu: Gpu) -> float:
    """Small blocks start a short kernel sooner. A long one does best with two teams or more."""
    team = _ceil_div(p.k, 1024)
    steps_per_sm = config.tile_count(p) * team / gpu.sm_count
    if p.activations == "nvfp4" and (team > 8 or steps_per_sm > 128):
        wanted = 32
    elif 24 <= steps_per_sm <= 64 and team in (1, 2, 4, 7):  # teams that about fill 8 warps
        wanted = 8
    else:
        wanted = 16
    return abs(config.k_split - wanted)


def _small_batch_cost(config: Config, p: Problem, gpu: Gpu) -> float:
    """Instructions on the busiest SM, slowed if it has few warps."""
    blocks = _ceil_div(config.tile_count(p), gpu.sm_count)
    steps = _ceil_div(p.k, config.k_split * 128)
    per_warp = 500 + steps * (config.rows * 10 + _ceil_div(config.tokens, 8) * 60)
    return per_warp * max(blocks * config.k_split, 16)


def _block_scaled_cost(config: Config, p: Problem, gpu: Gpu) -> float:
    """Clock cycles on the busiest SM, from the size of the MMA and of the loads that feed it."""
    m, n = (config.rows, config.tokens) if config.swapped else (config.tokens, config.rows)
    size_m, size_n = (p.n, p.m) if config.swapped else (p.m, p.n)
    across_m, across_n = config.cluster
    block_m = 128  # two SMs share a tile of 256
    clusters = p.batch * _ceil_div(size_m, block_m * across_m) * _ceil_div(size_n, n * across_n)
    # Clusters of more than two blocks cannot cover every SM.
    sms = gpu.sm_count if across_m * across_n <= 2 else gpu.sm_count * 9 // 10
    waves = _ceil_div(clusters * config.k_split, max(1, sms // (across_m * across_n)))
    # For 256 values of K, which is 144 bytes a row. A cluster reads a shared tile from L2 once.
    mma = block_m * n / (64 if gpu.arch < 120 else 8)
    into_sm = (block_m + n * block_m / m) * 144 / 64
    from_l2 = (block_m / across_n + n / across_m) * 144 / 48
    steps = _ceil_div(_ceil_div(p.k, 256), config.k_split)
    finish = 8 * n + (config.k_split - 1) * 3000  # the parts of a split are added in turn
    return waves * (steps * max(mma, into_sm, from_l2) + finish + 100 * across_m * across_n)


def _dense_cost(config: Config, p: Problem, gpu: Gpu) -> float:
    if not config.tokens:  # cuBLAS, whose epilogue is a pass of its own
        return 2
    return float(config.swapped != (p.m <= 64))


def _triton_cost(config: Config, p: Problem, gpu: Gpu) -> float:
    if p.m <= 32:
        return config.tokens
    return -config.tokens - (config == DOT_SCALED)


_COSTS: dict[str, Callable[[Config, Problem, Gpu], float]] = {
    "gemv": _gemv_cost,
    "small_batch": _small_batch_cost,
    "sm90": sm90_time.estimate,
    "sm100": _block_scaled_cost,
    "sm120": _block_scaled_cost,
    "dense": _dense_cost,
    "triton": _triton_cost,
}
