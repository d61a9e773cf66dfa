"""FP8 weights on Hopper: the sm90 kernel with another feed; see cpp/sm90/fp8.cuh."""

from dataclasses import dataclass, replace

import torch

from ...formats.dtypes import FLOAT_TYPES, HALF_DTYPES
from ...formats.fp8 import FP8Tensor
from ...formats.matrix import Matrix, narrowed
from ...runtime.device import Gpu
from ...runtime.kernel import Kernel
from ...runtime.steps import Steps
from ..base.call import Call, Epilogue, Problem
from . import sm90
from .sm90_time import microseconds

# As sm90's table, fitted on an H100 over the layers of benchmarks/fp8.py.
_CHUNK_TIMES = {
    64: {8: 0.54, 16: 0.56, 32: 0.60, 64: 0.73, 96: 0.89, 128: 0.99},
    128: {64: 1.28, 128: 1.73, 160: 1.92, 192: 2.06, 224: 2.33, 256: 2.53},
}
# Stream-K leans on L2, which these weights fill sooner than NVFP4 ones.
_STREAMED_FACTOR = 1.04
_BLOCK_ROWS, _BLOCK_COLUMNS = (1, 128), (64, 128, 256)


@dataclass(frozen=True)
class Config(sm90.Config):
    family = "sm90_fp8"
    bytes_per_weight = 1.0

    @property
    def feed(self) -> str:
        return "kFp8"

    def replacement(self, activations: str) -> None:
        return None

    @property
    def chunk_time(self) -> float:
        return _CHUNK_TIMES[self.rows][self.tokens]


CONFIGS = {
    config.name: config
    for rows, times in _CHUNK_TIMES.items()
    for tokens in times
    for config in Config.schedules_of(rows, tokens, prepared=False)
}


def kernels(dtype: torch.dtype, gpu: Gpu) -> list[Kernel]:
    """All that inputs of this type can need."""
    if gpu.arch != 90 or dtype not in HALF_DTYPES:
        return []
    return list(dict.fromkeys(c.kernel(FLOAT_TYPES[dtype].name) for c in CONFIGS.values()))


def refusal(weight: FP8Tensor, dtype: torch.dtype, gpu: Gpu) -> str | None:
    (down, across), (rows, columns) = weight.scale.shape, weight.block
    if gpu.arch != 90:
        return "only Hopper GPUs have a kernel for them"
    if dtype not in HALF_DTYPES:
        return f"the input is {dtype}"
    if weight.shape[1] % 16:
        return "K is no multiple of 16"
    if (down > 1 and rows not in _BLOCK_ROWS) or (across > 1 and columns not in _BLOCK_COLUMNS):
        return f"their scales are for blocks of {rows} x {columns}"
    return None


@dataclass(frozen=True)
class _ScaledByBlocks(Matrix):
    """`scales` is a contiguous float32 [blocks down, blocks across]."""

    block: tuple[int, int] = (1, 1)

    def scale_strides(self) -> tuple[int, int, int, int, int]:
        assert self.scales is not None
        (down, across), (rows, columns) = self.scales.shape, self.block
        row, group = 4 * across * (down > 1), 4 * 64 // columns * (across > 1)
        return (0, row, 32 * row, 128 * row, group) if rows == 1 else (0, 0, 0, row, group)


def _as_matrix(steps: Steps, weight: FP8Tensor) -> Matrix:
    values = Matrix(weight.data.view(torch.float8_e4m3fn)[None]).aligned(steps, "weights")
    if weight.has_blocks:
        return _ScaledByBlocks(values.data, steps.contiguous(weight.scale), block=weight.block)
    return replace(values, global_scale=weight.scale.T.expand(1, weight.shape[0]))


def add_steps(
    steps: Steps,
    x: torch.Tensor,
    weight: FP8Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    gpu: Gpu,
    name: str | None,
) -> bool:
    """x is [M, K] and out [M, N]. False, with nothing added, if the kernel cannot be built."""
    (m, k), kind = x.shape, FLOAT_TYPES[x.dtype].name
    problem = Problem(m, out.shape[1], k, 1, kind)
    fitting = [c for c in CONFIGS.values() if c.takes(problem) and name in (None, c.name)]
    config = min(
        fitting, key=lambda c: microseconds(c, problem, gpu) * _STREAMED_FACTOR**c.streamed
    )
    if not config.kernel(kind).is_usable(steps.device):
        return False
    epilogue = Epilogue(None if bias is None else narrowed(steps, bias)[None])
    a = Matrix(x[None]).aligned(steps, "activations")
    sm90.launch(steps, Call(a, _as_matrix(steps, weight), out[None], epilogue, 1.0), config)
    return True
