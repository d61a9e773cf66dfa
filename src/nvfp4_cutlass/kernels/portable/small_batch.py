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
_RUN_VALUES = 128  # A warp takes this much of K at a time.
# These were fitted on an H200, with the estimate of sm80_time.py.
_START = 2.27  # microseconds
_WARP_CYCLES = 71  # for a warp to start and to finish
# These are a warp's cycles for a run of one weight row, and of one token by its format.
_ROW_CYCLES, _TOKEN_CYCLES = 4.96, {"nvfp4": 4.38, "16bit": 4.08}
_FEWEST_WARPS = 14  # An SM that has fewer warps than this waits for memory, and is no quicker.
# With FP8 weights a warp loads nothing ahead, so it waits for memory in each run.
_FP8_START, _FP8_WAVE, _FP8_RUN = 1.36, 0.83, 0.77  # microseconds
_FP8_ROW_CYCLES, _FP8_TOKEN_CYCLES = 0.39, 3.07
_MOST_FP8_WARPS = {8: 32, 16: 24}  # By a tile's tokens, an SM has registers for this many warps.


@dataclass(frozen=True)
class Config(Tiled):
    warps: int  # the CTA's warps, which share K

    def runs(self, p: Problem) -> int:
        return ceil_div(p.k, self.warps * _RUN_VALUES)

    def timed_tokens(self, p: Problem) -> float:
        """Returns a tile's tokens, of which an absent one counts half, as its loads hit L1."""
        return (self.tokens + min(self.tokens, p.m / max(1, p.groups))) / 2

    def stalled_cycles(self, p: Problem, gpu: Gpu) -> float:
        """Returns what a CTA loses to tensor cores slower than Hopper's, which the fit includes."""
        mmas = self.rows * self.tokens * p.k / (16 * 8 * 16) / 4
        return mmas * (rates.cycles_per_mma(gpu) - rates.FEWEST_MMA_CYCLES)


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
        token_cycles = _TOKEN_CYCLES["nvfp4" if problem.activations == "nvfp4" else "16bit"]
        run = config.rows * _ROW_CYCLES + config.timed_tokens(problem) * token_cycles
        warps = max(blocks * config.warps, _FEWEST_WARPS)
        cycles = warps * (_WARP_CYCLES + config.runs(problem) * run)
        cycles += blocks * config.stalled_cycles(problem, gpu)
        return _START + rates.with_memory(cycles / gpu.hertz * 1e6, problem, gpu)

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
    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Estimates microseconds from the busiest SM's work, and the waits of each of its waves."""
        blocks, runs = ceil_div(config.tile_count(problem), gpu.sm_count), config.runs(problem)
        waves = ceil_div(blocks, _MOST_FP8_WARPS[config.tokens] // config.warps)
        run = config.rows * _FP8_ROW_CYCLES + config.timed_tokens(problem) * _FP8_TOKEN_CYCLES
        cycles = config.warps * (_WARP_CYCLES + runs * run) + config.stalled_cycles(problem, gpu)
        busy = waves * (_FP8_WAVE + runs * _FP8_RUN) + blocks * cycles / gpu.hertz * 1e6
        return _FP8_START + rates.with_memory(busy, problem, gpu)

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
