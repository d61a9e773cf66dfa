"""A Triton GEMM, for machines without nvcc; see triton_kernel.py."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

import torch

from ...formats.matrix import Matrix
from ...runtime.device import Gpu
from ...runtime.memory import strides_of
from ...runtime.steps import Steps
from ..base.call import GPU_ACTIVATIONS, Call, Problem
from ..base.config import Tiled
from ..elementwise.finish_fusion import Unfused


@dataclass(frozen=True)
class Config(Tiled):
    depth: int  # values of K in one step
    dot_scaled: bool = False  # on the FP4 tensor cores


class Triton(Unfused[Config]):
    activations = GPU_ACTIVATIONS

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "needs the triton package (pip install triton)"
        return super().refusal(problem, gpu)

    def config_refusal(self, config: Config, problem: Problem, gpu: Gpu | None) -> str | None:
        has_fp4_mma = gpu is not None and gpu.arch >= 100 and problem.activations == "nvfp4"
        is_legal = has_fp4_mma or not config.dot_scaled
        return None if is_legal else "needs a Blackwell GPU and nvfp4 activations"

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        return config.tokens if problem.m <= 32 else -config.tokens - config.dot_scaled

    def versions(self) -> list[str]:
        import triton

        source = Path(__file__).with_name("triton_kernel.py")
        return [triton.__version__, source.read_text(encoding="utf-8")]

    def add_plain_steps(self, steps: Steps, call: Call, config: Config) -> None:
        steps.in_torch(_launch, call.aligned(steps, code_bytes=1, scale_bytes=1), config)


def _launch(call: Call, config: Config) -> None:
    from .triton_kernel import gemm_kernel

    tiles = config.tile_count(call.problem)
    with torch.cuda.device_of(call.out):
        gemm_kernel[(tiles,)](*kernel_arguments(call, config), num_warps=warps_for(config))


def warps_for(config: Config) -> int:
    return 8 if config.rows * config.tokens >= 128 * 128 else 4


def kernel_arguments(call: Call, config: Config) -> tuple[object, ...]:
    def floats(tensor: torch.Tensor | None) -> tuple[object, ...]:
        return (None, 0, 0) if tensor is None else (tensor, *strides_of(tensor))

    def operand(matrix: Matrix) -> tuple[object, ...]:
        return (
            matrix.data,
            *strides_of(matrix.data)[:2],
            matrix.scales,
            *matrix.scale_strides(),
            *floats(matrix.global_scale),
        )

    problem = call.problem
    return (
        *operand(call.a),
        *operand(call.b),
        call.out,
        *strides_of(call.out),
        *floats(call.epilogue.bias),
        call.epilogue.alpha,
        call.host_alpha,
        problem.m,
        problem.n,
        problem.k,
        config.tokens,
        config.rows,
        config.depth,
        config.dot_scaled,
    )


TRITON = Triton(
    "triton",
    [
        Config("decode_32x16", rows=32, tokens=16, depth=128),
        Config("decode_64x128", rows=64, tokens=128, depth=64),
        Config("dot_scaled_128x128", rows=128, tokens=128, depth=128, dot_scaled=True),
    ],
)
