"""Any number of tokens from sm_80 on, with cp.async and mma.sync; see cpp/portable/sm80.cuh."""

from dataclasses import replace

import torch

from ...formats import dequantize
from ...formats.matrix import pieces
from ...runtime.device import Gpu, gpu_of
from ...runtime.kernel import Kernel
from ...runtime.memory import ceil_div
from ...runtime.steps import Steps
from ..base import abi, fp8
from ..base.backend import Backend
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..elementwise import finish_sums, routing
from .sm80_config import Config
from .sm80_time import microseconds, stages_for

# After its name, each has: the weight rows and tokens of a CTA; the rows of a warp; the warps along
# K; the depth of a stage; and the cycles of a fragment. All fit in 99 KB, except 128 x 64 x 256.
_TILES = [
    Config("32x8x512", 32, 8, 32, 4, 512, 35.6),
    Config("64x8x256", 64, 8, 32, 2, 256, 32.9),
    Config("32x16x512", 32, 16, 32, 4, 512, 35.6),
    Config("64x16x256", 64, 16, 32, 2, 256, 33.0),
    Config("64x32x256", 64, 32, 64, 4, 256, 31.7),
    Config("128x32x128", 128, 32, 64, 2, 128, 38.1, skips=True),
    Config("128x64x128", 128, 64, 64, 2, 128, 24.0),
    Config("128x64x256", 128, 64, 64, 4, 256, 26.9),
    Config("256x64x128", 256, 64, 64, 1, 128, 32.8, skips=True),
]
_FP8_TILES = [
    Config("64x16x128", 64, 16, 32, 2, 128, 38.9),
    Config("64x32x128", 64, 32, 32, 2, 128, 40.9),
    Config("128x64x128", 128, 64, 64, 2, 128, 35.0),
]
_SPLITS = (1, 2, 3, 4, 6)


def _mma_format(activations: str) -> str:
    return "bf16" if activations == "nvfp4" else activations  # NVFP4 is decoded beforehand.


class Sm80(Backend[Config]):
    activations: tuple[str, ...] = GPU_ACTIVATIONS
    features: tuple[str, ...] = ("bias", "alpha", *FUSED_FEATURES, "groups")

    def config_refusal(self, config: Config, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu and not config.ctas_that_fit(2, gpu):
            return f"needs {ceil_div(config.shared_bytes(2), 1024)} KB of shared memory"
        return "cannot split groups" if config.split > 1 and problem.groups else None

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        return microseconds(config, problem, gpu)

    def worth_timing(self, ranked: list[Config], problem: Problem, gpu: Gpu) -> list[Config]:
        return self.near_the_best(ranked, problem, gpu)

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [
            config.kernel(_mma_format(problem.activations)),
            *[routing.KERNEL] * bool(problem.groups),
            *[dequantize.KERNEL] * (problem.activations == "nvfp4"),
        ]

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        p, parts = call.problem, [call]
        if p.activations == "nvfp4" and not p.groups:
            most_values = finish_sums.SCRATCH_BYTES // 2
            parts = [call.part(*piece) for piece in pieces(p.batch, p.m, p.k, most_values)]
        for part in parts:
            decoded = replace(part, a=dequantize.decoded(steps, part.a, torch.bfloat16))
            readable = decoded.aligned(steps, 8, scale_bytes=4 if call.b.layout == "blocked" else 1)
            _launch(steps, routing.with_table(steps, readable, config.tokens), config, part.problem)


class Sm80Fp8(fp8.Fp8Backend[Config], Sm80):
    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        _launch(steps, fp8.readable(steps, call), config, call.problem)


def _launch(steps: Steps, call: Call, config: Config, p: Problem) -> None:
    gpu = gpu_of(steps.device)
    assert gpu is not None
    abi.launch(
        steps,
        config.kernel(_mma_format(p.activations)),
        call,
        may_want_workspace=config.split > 1,
        stages=stages_for(config, p, gpu),
        split=config.split,
    )


def _configs(family: str, weights: str, tiles: list[Config]) -> list[Config]:
    return [
        replace(
            tile,
            name=f"{family}_{tile.name}" + f"_split{split}" * (split > 1),
            weights=weights,
            split=split,
        )
        for tile in tiles
        for split in _SPLITS
    ]


SM80 = Sm80("sm80", _configs("sm80", "nvfp4", _TILES))
SM80_FP8 = Sm80Fp8("sm80_fp8", _configs("sm80_fp8", "fp8", _FP8_TILES))
