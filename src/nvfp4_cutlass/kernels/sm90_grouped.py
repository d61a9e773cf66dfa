"""Grouped products on Hopper, with wgmma; see cpp/sm90_grouped.cuh."""

from dataclasses import dataclass, replace

import torch

from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Matrix
from ..formats.scale_layout import KERNEL as SCALE_LAYOUT
from ..runtime.device import Gpu
from ..runtime.kernel import Kernel, ints
from ..runtime.memory import ceil_div, strides_of
from ..runtime.placeholders import has_aligned_rows
from ..runtime.steps import Steps
from . import abi, routing
from .backend import Backend, Rank
from .call import GPU_ACTIVATIONS, Call, Problem
from .config import Tiled

_TILES = [
    (64, 8, 2, 2, 8, 2),
    (64, 8, 2, 2, 8, 4),
    (128, 8, 1, 2, 8, 4),
    (64, 16, 2, 2, 8, 4),
    (128, 16, 1, 2, 8, 2),
    (128, 16, 1, 2, 8, 4),
    (128, 32, 1, 2, 8, 2),
    (128, 48, 1, 2, 8, 2),
    (256, 64, 1, 1, 8, 2),
    (256, 96, 1, 1, 16, 2),
    (256, 96, 1, 1, 8, 2),
    (192, 128, 1, 1, 16, 2),
    (192, 128, 1, 1, 16, 4),
    (192, 160, 1, 1, 16, 2),
    (128, 256, 1, 1, 16, 4),
]
KNOBS = dict(knob_dynamic=1, knob_evict=0, knob_promotion=3 + 4 * 2)


@dataclass(frozen=True)
class Config(Tiled):
    teams: int  # of warpgroups, which take the chunks of K in turn
    blocks: int  # to an SM
    step: int
    batch: int

    def sorts(self, pairs: int) -> bool:
        """Whether the kernel takes so many expert ids in place of a table."""
        return self.tokens <= 16 and pairs <= 32


class Args(abi.FusedArgs):
    cpp_name = "sm90_grouped::Args"
    _fields_ = ints("arranges_output takes_raw_tokens loads_weights_early " + " ".join(KNOBS))


def _kernel(config: Config, activations: str) -> Kernel:
    kind = "bf16" if activations == "nvfp4" else activations  # as they are arranged
    sizes = f"{config.rows}, {config.tokens}, {config.teams}, {config.blocks}"
    sizes += f", {config.step}, {config.batch}"
    return Kernel(
        f"sm90_grouped-{kind}-{config.name}",
        "sm90_grouped.cuh",
        f"sm90_grouped::run<sm90_grouped::Config<{abi.CPP_TYPES[kind]}, {sizes}>>",
        Args,
        uses_cutlass=True,
    )


def _readable(steps: Steps, weights: Matrix, may_be_ragged: bool) -> Matrix:
    if weights.layout == "blocked":
        steps.warn(
            "the weights' scales are rearranged on every call, because grouped products on this "
            "GPU read linear ones. Pass weights.to_layout('linear') to avoid that."
        )
    weights = weights.in_layout(steps, "linear").aligned(steps, "weights", 16, 4)
    scales = weights.scales
    assert scales is not None
    if has_aligned_rows(scales, 16) or (may_be_ragged and strides_of(scales)[0] % 16 == 0):
        return weights
    steps.warn(
        "the weights' scales are copied on every call, because their rows are not aligned to 16 "
        "bytes and N is no multiple of 4"
    )
    *lead, count = scales.shape
    padded = steps.scratch((*lead, ceil_div(count, 16) * 16), torch.uint8)[..., :count]
    steps.in_torch(torch.Tensor.copy_, padded, scales)
    return replace(weights, scales=padded)


def with_readable_weights(steps: Steps, call: Call) -> Call:
    may_be_ragged, epilogue = call.out.shape[2] % 4 == 0, call.epilogue
    if gate := epilogue.gate:
        up = _readable(steps, gate.weights, may_be_ragged)
        epilogue = replace(epilogue, gate=replace(gate, weights=up))
    return replace(call, b=_readable(steps, call.b, may_be_ragged), epilogue=epilogue)


def launch(steps: Steps, call: Call, config: Config, **own: bool) -> None:
    """With readable weights, arranged activations and a table."""
    abi.launch(steps, _kernel(config, FLOAT_TYPES[call.a.data.dtype].name), call, **own, **KNOBS)


class Sm90Grouped(Backend[Config]):
    archs = (90,)
    hardware = "a Hopper GPU (sm_90)"
    activations = GPU_ACTIVATIONS
    features = ("bias", "alpha", "gate", "activation", "groups")
    k_multiple = 64

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        return super().refusal(problem, gpu) or (None if problem.groups else "needs groups")

    def rank(self, problem: Problem, gpu: Gpu) -> Rank | None:
        return Rank.FIRST if problem.groups else None

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        return abs(config.tokens - 1.5 * problem.m / problem.groups)

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [_kernel(config, problem.activations), routing.KERNEL]

    def helpers(self) -> list[Kernel]:
        return [SCALE_LAYOUT]

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        a, arranging = routing.arranged(steps, call.a)
        call = replace(with_readable_weights(steps, call), a=a)
        launch(steps, routing.with_table(steps, call, config.tokens, arranging), config)


SM90_GROUPED = Sm90Grouped(
    "sm90_grouped",
    [
        Config(f"{r}x{t}_grouped{step}b{batch}", r, t, teams, blocks, step, batch)
        for r, t, teams, blocks, step, batch in _TILES
    ],
)
