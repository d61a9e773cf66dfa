"""What the kernels for FP8 weights have in common; see cpp/common/fp8.cuh."""

from dataclasses import dataclass, replace

from ...formats.matrix import Matrix, in_kernel_dtype
from ...runtime.device import Gpu
from ...runtime.steps import Steps
from .backend import Backend, C
from .call import Call, Problem

_BLOCK_ROWS, _BLOCK_COLUMNS = (0, 1, 128), (0, 64, 128, 256)  # see Problem.scale_block


class Fp8Backend(Backend[C]):
    """Turns a backend for NVFP4 weights into one for FP8, when it is the first base class."""

    weights: tuple[str, ...] = ("fp8",)
    activations: tuple[str, ...] = ("fp16", "bf16")
    features: tuple[str, ...] = ("bias", "alpha")
    k_multiple = 16

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if refusal := super().refusal(problem, gpu):
            return refusal
        rows, columns = problem.scale_block
        if rows not in _BLOCK_ROWS or columns not in _BLOCK_COLUMNS:
            return f"takes no scales for blocks of {rows or problem.n} x {columns or problem.k}"
        return "takes no batch" if problem.batch > 1 else None


@dataclass(frozen=True)
class _ScaledByBlocks(Matrix):
    """Holds FP8 weights whose `scales` are a contiguous float32 [blocks down, blocks across]."""

    block: tuple[int, int] = (1, 1)

    def scale_strides(self) -> tuple[int, int, int, int, int]:
        assert self.scales is not None
        (down, across), (rows, columns) = self.scales.shape, self.block
        row, group = 4 * across * (down > 1), 4 * 64 // columns * (across > 1)
        return (0, row, 32 * row, 128 * row, group) if rows == 1 else (0, 0, 0, row, group)


def readable(steps: Steps, call: Call) -> Call:
    """Returns the call as the kernels read it, with scales by row as the weights' global scale."""
    epilogue = call.epilogue
    if epilogue.bias is not None:
        epilogue = replace(epilogue, bias=in_kernel_dtype(steps, epilogue.bias))
    a = call.a.aligned(steps, "activations")
    tensor, data = call.b.as_fp8()[0], call.b.aligned(steps, "weights").data
    b = (
        _ScaledByBlocks("fp8", data, steps.contiguous(tensor.scale), block=tensor.block)
        if tensor.has_blocks
        else Matrix("fp8", data, global_scale=tensor.scale.T.expand(1, tensor.shape[0]))
    )
    return replace(call, a=a, b=b, epilogue=epilogue)
