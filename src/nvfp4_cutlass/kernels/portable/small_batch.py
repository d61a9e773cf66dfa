"""A few tokens at a time, on mma.sync; see cpp/portable/small_batch.cuh."""

import math
from dataclasses import dataclass

from ...runtime.device import Gpu
from ...runtime.kernel import Kernel, struct_fields
from ...runtime.memory import ceil_div
from ...runtime.steps import Steps
from ..base import abi
from ..base.backend import Backend
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..base.config import Tiled
from ..elementwise import routing
from . import rates

# For each tile of (weight rows, tokens), these are the numbers of warps that it may have.
_TILES = {(16, 8): (4, 8, 16), (32, 8): (4, 8, 16), (32, 16): (4, 8), (32, 32): (4, 8)}
# These were fitted on an H200, with the estimate of sm80_time.py. The first is in microseconds.
_START, _CYCLES_PER_INSTRUCTION = 1.2, 0.52


@dataclass(frozen=True)
class Config(Tiled):
    warps: int  # the CTA's warps, which share K


class Args(abi.FusedArgs):
    cpp_name = "small_batch::Args"
    _fields_ = struct_fields("warps")


def _kernel(config: Config, activations: str) -> Kernel:
    return Kernel(
        f"small_batch-{activations}-{config.rows}x{config.tokens}",
        "portable/small_batch.cuh",
        f"small_batch::run<{abi.CPP_TYPES[activations]}, {config.rows}, {config.tokens}>",
        Args,
    )


class SmallBatch(Backend[Config]):
    activations = GPU_ACTIVATIONS
    features = ("bias", "alpha", *FUSED_FEATURES, "groups")

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Estimates microseconds from the busiest SM's work, with a penalty if it has few warps."""
        tiles = config.tile_count(problem)
        if problem.groups:
            each = ceil_div(problem.weight_rows, config.rows)
            tiles = math.ceil(each * routing.expected_tiles(problem, config.tokens))
        blocks = ceil_div(tiles, gpu.sm_count)
        steps = ceil_div(problem.k, config.warps * 128)
        per_warp = 500 + steps * (config.rows * 10 + ceil_div(config.tokens, 8) * 60)
        cycles = _CYCLES_PER_INSTRUCTION * per_warp * max(blocks * config.warps, 16)
        # The fit includes MMAs as quick as Hopper's, so only a slower tensor core adds to it.
        mmas = blocks * config.rows * config.tokens * problem.k / (16 * 8 * 16) / 4
        cycles += mmas * (rates.cycles_per_mma(gpu) - rates.FEWEST_MMA_CYCLES)
        return _START + rates.with_memory(cycles / gpu.hertz * 1e6, problem, gpu)

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [_kernel(config, problem.activations), *[routing.KERNEL] * bool(problem.groups)]

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        readable = routing.with_table(
            steps, call.aligned(steps, code_bytes=8, scale_bytes=1), config.tokens
        )
        abi.launch(steps, _kernel(config, call.problem.activations), readable, warps=config.warps)


SMALL_BATCH = SmallBatch(
    "small_batch",
    [
        Config(f"{rows}x{tokens}_warps{warps}", rows, tokens, warps)
        for (rows, tokens), counts in _TILES.items()
        for warps in counts
    ],
)
