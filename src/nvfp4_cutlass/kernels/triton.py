"""A Triton GEMM, for machines without nvcc; see triton_kernel.py."""

import importlib.util

import torch

from ..formats.matrix import Matrix, strides_of
from ..gpu import Gpu
from .backend import Backend
from .call import Call, Problem
from .config import Config

DOT_SCALED = Config("dot_scaled_128x128", rows=128, tokens=128, depth=128)


class Triton(Backend):
    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if importlib.util.find_spec("triton") is None:
            return "needs the triton package (pip install triton)"
        return super().refusal(problem, gpu)

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        has_fp4_mma = gpu is not None and gpu.arch >= 100 and problem.activations == "nvfp4"
        return [config for config in self.configs.values() if has_fp4_mma or config != DOT_SCALED]

    def run(self, call: Call, config: Config) -> None:
        from .triton_kernel import gemm_kernel  # importing triton is slow

        call = call.aligned(code_bytes=1, scale_bytes=1)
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
        *floats(call.bias),
        call.alpha,
        call.host_alpha,
        problem.m,
        problem.n,
        problem.k,
        config.tokens,
        config.rows,
        config.depth,
        config == DOT_SCALED,
    )


TRITON = Triton(
    "triton",
    [
        Config("decode_32x16", rows=32, tokens=16, depth=128),
        Config("decode_64x128", rows=64, tokens=128, depth=64),
        DOT_SCALED,
    ],
)
