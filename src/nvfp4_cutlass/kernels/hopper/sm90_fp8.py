"""FP8 weights on Hopper: the sm90 kernel with another decoder; see cpp/hopper/sm90/fp8.cuh."""

from dataclasses import dataclass, replace

from ...formats.matrix import Matrix, in_kernel_dtype
from ...runtime.device import Gpu
from ...runtime.kernel import Kernel
from ...runtime.steps import Steps
from ..base.call import Call, Problem
from . import sm90, sm90_config

# An SM's microseconds for one chunk, by weight rows and tokens. They were fitted on an H100, over
# the layers of benchmarks/fp8.py.
_CHUNK_TIMES = {
    64: {8: 0.54, 16: 0.56, 32: 0.60, 64: 0.73, 96: 0.89, 128: 0.99},
    128: {64: 1.28, 128: 1.73, 160: 1.92, 192: 2.06, 224: 2.33, 256: 2.53},
}
# Stream-K leans on L2, which these weights fill sooner than NVFP4 ones.
_STREAMED_FACTOR = 1.04
_BLOCK_ROWS, _BLOCK_COLUMNS = (0, 1, 128), (0, 64, 128, 256)  # see Problem.scale_block


@dataclass(frozen=True)
class Config(sm90_config.Config):
    family = "sm90_fp8"
    weight_tag = "Fp8"
    prefix = "fp8_"

    @property
    def feed(self) -> str:
        return "kDirect"

    @property
    def chunk_time(self) -> float:
        return _CHUNK_TIMES[self.rows][self.tokens]


@dataclass(frozen=True)
class _ScaledByBlocks(Matrix):
    """Holds FP8 weights whose `scales` are a contiguous float32 [blocks down, blocks across]."""

    block: tuple[int, int] = (1, 1)

    def scale_strides(self) -> tuple[int, int, int, int, int]:
        assert self.scales is not None
        (down, across), (rows, columns) = self.scales.shape, self.block
        row, group = 4 * across * (down > 1), 4 * 64 // columns * (across > 1)
        return (0, row, 32 * row, 128 * row, group) if rows == 1 else (0, 0, 0, row, group)


def _readable(steps: Steps, weights: Matrix) -> Matrix:
    """Returns the weights as the kernel reads them, with scales by row as the global scale."""
    tensor, data = weights.as_fp8()[0], weights.aligned(steps, "weights").data
    if tensor.has_blocks:
        return _ScaledByBlocks("fp8", data, steps.contiguous(tensor.scale), block=tensor.block)
    return Matrix("fp8", data, global_scale=tensor.scale.T.expand(1, tensor.shape[0]))


class Sm90Fp8(sm90.Sm90):
    weights = ("fp8",)
    activations = ("fp16", "bf16")
    features = ("bias", "alpha")
    k_multiple = 16

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if refusal := super().refusal(problem, gpu):
            return refusal
        rows, columns = problem.scale_block
        if rows not in _BLOCK_ROWS or columns not in _BLOCK_COLUMNS:
            return f"takes no scales for blocks of {rows or problem.n} x {columns or problem.k}"
        return "takes no batch" if problem.batch > 1 else None

    def cost(self, config: sm90_config.Config, problem: Problem, gpu: Gpu) -> float:
        return super().cost(config, problem, gpu) * _STREAMED_FACTOR**config.streamed

    def helpers(self) -> list[Kernel]:
        return []

    def add_steps(self, steps: Steps, call: Call, config: sm90_config.Config) -> None:
        epilogue, problem = call.epilogue, call.problem
        if epilogue.bias is not None:
            epilogue = replace(epilogue, bias=in_kernel_dtype(steps, epilogue.bias))
        a, b = call.a.aligned(steps, "activations"), _readable(steps, call.b)
        sm90.launch(steps, replace(call, a=a, b=b, epilogue=epilogue), config, problem)


SM90_FP8 = Sm90Fp8(
    "sm90_fp8",
    [
        config
        for rows, times in _CHUNK_TIMES.items()
        for tokens in times
        for config in Config.schedules_of(rows, tokens, prepared=False)
    ],
)
