"""A few tokens at a time, on mma.sync; see cpp/portable/small_batch.cuh."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ...runtime.device import Gpu
from ...runtime.kernel import Kernel, struct_fields
from ...runtime.memory import ceil_div
from ...runtime.steps import Steps
from ..base import abi, fp8
from ..base.backend import Backend
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..base.config import Tiled
from ..elementwise import routing
from . import rates

# For each tile of (weight rows, tokens), these are the numbers of warps that it may have.
_TILES = {(16, 8): (4, 8, 16), (32, 8): (4, 8, 16), (32, 16): (4, 8)}
_FP8_TILES = {(16, 8): (4, 8, 16), (16, 16): (4, 8, 16)}
_RUN_VALUES = {"nvfp4": 128, "fp8": 64}  # A warp takes this much of K at a time.
# These were fitted on an H200, with the estimate of sm80_time.py.
_START = 2.27  # microseconds
_WARP_CYCLES = 71  # for a warp to start and to finish
# A warp's cycles for 128 values of one weight row or of one token, by their format.
_ROW_CYCLES = {"nvfp4": 4.96, "fp8": 3.48}
_TOKEN_CYCLES = {"nvfp4": 4.38, "16bit": 4.08}
# An SM that has fewer warps than this waits for memory, and is no quicker.
_FEWEST_WARPS = {"nvfp4": 14, "fp8": 24}
_MOST_FP8_WARPS = {8: 40, 16: 36}  # By a tile's tokens, an SM has registers for this many warps.
_LATE_RUN = 0.35  # Any further warp waits this many microseconds for memory, in each of its runs.


@dataclass(frozen=True)
class Config(Tiled):
    warps: int  # the CTA's warps, which share K


class Args(abi.FusedArgs):
    cpp_name = "small_batch::Args"
    _fields_ = struct_fields("warps")


class SmallBatch(Backend[Config]):
    activations: tuple[str, ...] = GPU_ACTIVATIONS
    features: tuple[str, ...] = ("bias", "alpha", *FUSED_FEATURES, "groups")

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Estimates microseconds from the busiest SM's work, with a penalty if it has few warps."""
        tiles = config.tile_count(problem)
        if problem.groups:
            each = ceil_div(problem.weight_rows, config.rows)
            tiles = math.ceil(each * routing.expected_tiles(problem, config.tokens))
        blocks = ceil_div(tiles, gpu.sm_count)
        runs = ceil_div(problem.k, config.warps * _RUN_VALUES[problem.weights])
        steps = runs * _RUN_VALUES[problem.weights] / 128
        tokens = (config.tokens + min(config.tokens, problem.m / max(1, problem.groups))) / 2
        step = config.rows * _ROW_CYCLES[problem.weights]
        step += tokens * _TOKEN_CYCLES["nvfp4" if problem.activations == "nvfp4" else "16bit"]
        cycles = (_WARP_CYCLES + steps * step) * max(
            blocks * config.warps, _FEWEST_WARPS[problem.weights]
        )
        # The fit includes MMAs as quick as Hopper's, so only a slower tensor core adds to it.
        mmas = blocks * config.rows * config.tokens * problem.k / (16 * 8 * 16) / 4
        cycles += mmas * (rates.cycles_per_mma(gpu) - rates.FEWEST_MMA_CYCLES)
        waits = _START
        if problem.weights == "fp8" and blocks * config.warps > _MOST_FP8_WARPS[config.tokens]:
            waits += runs * _LATE_RUN
        return waits + rates.with_memory(cycles / gpu.hertz * 1e6, problem, gpu)

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [self._kernel(config, problem), *[routing.KERNEL] * bool(problem.groups)]

    def _kernel(self, config: Config, p: Problem) -> Kernel:
        tile = f"{abi.CPP_TYPES[p.activations]}, {config.rows}, {config.tokens}"
        return Kernel(
            f"{self.name}-{p.activations}-{config.rows}x{config.tokens}",
            "portable/small_batch.cuh",
            f"small_batch::run<{tile}, {abi.CPP_TYPES[p.weights]}>",
            Args,
        )

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        readable = routing.with_table(
            steps, call.aligned(steps, code_bytes=8, scale_bytes=1), config.tokens
        )
        abi.launch(steps, self._kernel(config, call.problem), readable, warps=config.warps)


class SmallBatchFp8(fp8.Fp8Backend[Config], SmallBatch):
    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        kernel = self._kernel(config, call.problem)
        abi.launch(steps, kernel, fp8.readable(steps, call), warps=config.warps)


def _configs(prefix: str, tiles: Mapping[tuple[int, int], tuple[int, ...]]) -> list[Config]:
    return [
        Config(f"{prefix}{rows}x{tokens}_warps{warps}", rows, tokens, warps)
        for (rows, tokens), counts in tiles.items()
        for warps in counts
    ]


SMALL_BATCH = SmallBatch("small_batch", _configs("", _TILES))
SMALL_BATCH_FP8 = SmallBatchFp8("small_batch_fp8", _configs("fp8_", _FP8_TILES))
