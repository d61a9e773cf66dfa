"""One token at a time; see cpp/portable/gemv.cuh."""

from dataclasses import dataclass

from ...runtime.device import Gpu
from ...runtime.kernel import Kernel, struct_fields
from ...runtime.memory import ceil_div
from ...runtime.placeholders import has_aligned_rows
from ...runtime.steps import Steps
from ..base import abi
from ..base.backend import Backend
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..base.config import Tiled
from ..elementwise import finish_fusion

_LONGEST_QUANTIZED = 16384  # a CTA has shared memory for a token of this many values


@dataclass(frozen=True)
class Config(Tiled):
    warps: int  # the most that a CTA has


class Args(abi.FusedArgs):
    cpp_name = "gemv::Args"
    _fields_ = struct_fields("warps unrounded")


def _kernel(activations: str) -> Kernel:
    entry = f"gemv::run<{abi.CPP_TYPES[activations]}>"
    return Kernel(f"gemv-{activations}", "portable/gemv.cuh", entry, Args)


class Gemv(Backend[Config]):
    activations = GPU_ACTIVATIONS
    features = ("bias", "alpha", *FUSED_FEATURES)

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Prefers small CTAs for a short kernel, which start sooner, and larger ones otherwise."""
        team = ceil_div(problem.k, 1024)
        steps_per_sm = config.tile_count(problem) * team / gpu.sm_count
        if problem.activations == "nvfp4" and (team > 8 or steps_per_sm > 128):
            wanted = 32
        elif 24 <= steps_per_sm <= 64 and team in (1, 2, 4, 7):  # teams that about fill 8 warps
            wanted = 8
        else:
            wanted = 16
        return abs(config.warps - wanted)

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [_kernel(problem.activations)]

    def helpers(self) -> list[Kernel]:
        return [finish_fusion.KERNEL]

    def fusing_config(self, chosen: Config, problem: Problem, gpu: Gpu | None) -> Config | None:
        p, is_hopper = problem, gpu is not None and gpu.arch == 90
        fits = p.m == 1 and not p.is_fused and p.k % 32 == 0 and p.k <= _LONGEST_QUANTIZED
        # Every CTA quantizes the whole token, so the fewer CTAs the better.
        largest = self.configs["4x1_warps32"]
        return largest if is_hopper and p.prologue == "quantize" and fits else None

    def can_read(self, call: Call) -> bool:
        b = call.b
        assert b.scales is not None
        return call.prologue is None or (
            call.a.format in self.activations
            and has_aligned_rows(b.data, 16)
            and has_aligned_rows(b.scales, 16 if b.layout == "blocked" else 2)
            and b.data.stride(1) < 2**32
        )

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        readable = call.aligned(steps, code_bytes=8, scale_bytes=1)
        if (gate := readable.epilogue.gate) and not gate.weights.has_strides_of(readable.b):
            steps.warn("gate and up are multiplied by two launches, because their strides differ")
            finish_fusion.add_separately(
                steps, readable, lambda one: self.add_steps(steps, one, config)
            )
            return
        kernel = _kernel(call.problem.activations)
        abi.launch(steps, kernel, readable, warps=config.warps, unrounded=abi.unrounded_type(call))


GEMV = Gemv("gemv", [Config(f"4x1_warps{warps}", 4, 1, warps) for warps in (8, 16, 32)])
