"""Decodes once to 16 bits, which is exact, and then runs a dense GEMM.

On Hopper that GEMM is CUTLASS's (cpp/dense.cuh); elsewhere it is cuBLAS's, through torch.
"""

from dataclasses import replace

import torch

from ..formats import dequantize
from ..formats.matrix import Matrix
from ..gpu import Gpu, Kernel
from . import abi, adapter, finish_sums
from .backend import Backend
from .call import ACTIVATION_DTYPES, Call, Problem
from .config import Config

_CUBLAS = Config("cublas")


class Dense(Backend):
    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        if gpu is None or gpu.arch != 90 or adapter.output_refusal(problem):
            return [_CUBLAS]
        return [c for c in self.configs.values() if c.k_split == 1 or c.k_split * 64 <= problem.k]

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        second = finish_sums.KERNEL if config == _CUBLAS else _cutlass_kernel(config, problem)
        return [second, dequantize.KERNEL]

    def run(self, call: Call, config: Config) -> None:
        dtype = ACTIVATION_DTYPES[_decoded_kind(call.problem)]
        multiply = _multiply_with_cublas if config == _CUBLAS else _multiply_with_cutlass
        for same_weights in call.by_weights(finish_sums.SCRATCH_BYTES // 2):
            weights = _decoded(same_weights.b, dtype)
            # A fused epilogue on 16-bit activations needs no scratch that grows with M.
            whole = config != _CUBLAS and call.a.scales is None
            parts = same_weights.by_tokens(finish_sums.SCRATCH_BYTES // 4)
            for part in [same_weights] if whole else parts:
                multiply(replace(part, a=_decoded(part.a, dtype), b=weights), config)
            del weights  # before the next piece is allocated


def _decoded_kind(problem: Problem) -> str:
    return "bf16" if problem.activations == "nvfp4" else problem.activations


def _cutlass_kernel(config: Config, problem: Problem) -> Kernel:
    return adapter.cutlass_kernel("dense", config, problem.out_dtype, _decoded_kind(problem))


def _decoded(matrix: Matrix, dtype: torch.dtype) -> Matrix:
    """Code x scale. The global scale is left for the epilogue, where it causes no rounding."""
    if matrix.scales is None:
        return matrix
    values = dequantize.decode_matrix(Matrix(matrix.data, matrix.scales), dtype)
    return Matrix(values, None, matrix.global_scale)


def _multiply_with_cublas(call: Call, config: Config) -> None:
    with torch.autocast("cuda", enabled=False):
        sums = torch.bmm(call.a.data, call.b.data.mT, out_dtype=torch.float32)
    finish_sums.finish(sums, call)


def _multiply_with_cutlass(call: Call, config: Config) -> None:
    ready = adapter.with_storable_out(call.aligned(code_bytes=16, scale_bytes=1))
    ready = replace(ready, a=adapter.without_sharing(ready.a))
    launch = _cutlass_kernel(config, call.problem).on(call.out.device)
    abi.bind_with_workspace(launch, ready, config)(ready.addresses(), call.host_alpha)
    if ready.out is not call.out:
        call.out.copy_(ready.out)


DENSE = Dense(
    "dense",
    [
        Config("wgmma_128x256", rows=256, tokens=128, depth=64),
        Config(
            "wgmma_128x64_swapped_split2", rows=128, tokens=64, k_split=2, swapped=True, depth=64
        ),
        _CUBLAS,
    ],
)
