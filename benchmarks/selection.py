"""How far the rules' choice is from the fastest, on layers that they were not fitted to."""

import itertools
import statistics

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.bench import cases
from nvfp4_cutlass.dispatch import selection
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.kernels.base.config import Config, Tiled
from nvfp4_cutlass.runtime.device import Gpu, gpu_of, required_gpu
from nvfp4_cutlass.tuning.autotune import time_candidates

LAYERS = cases.two_layers_each(cases.UNFITTED)
TOKENS = [1, 3, 24, 100, 700]
BACKENDS = ["gemv", "small_batch", "sm90", "sm100", "sm120", "dense"]


def has_a_chance(config: Config, p: Problem, gpu: Gpu) -> bool:
    """Judged by sizes alone, so that the rules do not pick their own rivals."""
    if not isinstance(config, Tiled):
        return True
    split = int(config.name.partition("_split")[2][:1] or 1)
    waves = config.tile_count(p) * split / gpu.sm_count
    if (split > 1 and waves > 4) or (config.name.endswith("_assisted") and waves >= 1):
        return False
    return p.m / 8 <= config.tokens <= max(2 * p.m, 8)


def chosen_over_best(problem: Problem, device: torch.device) -> float:
    gpu = gpu_of(device)
    chosen = selection.usable(problem, device)
    rivals = [
        selection.Choice(backend.name, config.name)
        for backend, config in selection.candidates(problem, gpu, BACKENDS)
        if has_a_chance(config, problem, gpu)
    ]
    times = time_candidates(problem, dict.fromkeys([chosen, *rivals]), device)
    best = min(times, key=times.get)
    print(
        f"{problem}: {chosen} takes {times[chosen]:.1f} us;",
        f"the best of {len(times)}, {best}, {times[best]:.1f} us",
        flush=True,
    )
    return times[chosen] / times[best]


def main() -> None:
    device = required_gpu()
    nv.warmup()
    print(torch.cuda.get_device_name(device))
    for activations in ("bf16", "nvfp4"):
        ratios = [
            chosen_over_best(Problem(m, n, k, 1, activations), device)
            for (n, k), m in itertools.product(LAYERS, TOKENS)
        ]
        mean = statistics.geometric_mean(ratios)
        print(f"{activations}: {mean:.3f} in geometric mean, {max(ratios):.2f} at worst")


if __name__ == "__main__":
    main()
