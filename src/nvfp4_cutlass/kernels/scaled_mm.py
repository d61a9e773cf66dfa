"""NVFP4 x NVFP4 through torch._scaled_mm, which is cuBLASLt. Needs Blackwell, but no nvcc."""

import torch

from ..formats.matrix import Matrix
from ..gpu import Gpu
from . import finish_sums
from .adapter import with_blocked_scales
from .backend import Backend
from .call import Call, Problem
from .config import Config


class ScaledMm(Backend):
    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu is None or gpu.arch < 100:
            return "needs tensors on a Blackwell GPU"
        if problem.activations != "nvfp4":
            return "needs NVFP4 activations"
        if problem.k % 32 or problem.n % 16:
            return f"needs K and N to be multiples of 32 and 16, got {problem.k} and {problem.n}"
        return None

    def run(self, call: Call, config: Config) -> None:
        call = call.aligned(code_bytes=16, scale_bytes=1)
        for batch in range(call.problem.batch):
            one = call.part(slice(batch, batch + 1))
            weights, weight_scales = _operand(one.b)
            for part in one.by_tokens(finish_sums.SCRATCH_BYTES // 4):
                tokens, token_scales = _operand(part.a)
                sums = torch._scaled_mm(
                    tokens, weights.t(), token_scales, weight_scales, out_dtype=torch.float32
                )
                finish_sums.finish(sums[None], part)


def _operand(matrix: Matrix) -> tuple[torch.Tensor, torch.Tensor]:
    scales = with_blocked_scales(matrix).scales
    assert scales is not None
    data = matrix.data[0].contiguous()
    return data.view(torch.float4_e2m1fn_x2), scales[0].view(torch.float8_e4m3fn)


SCALED_MM = ScaledMm("scaled_mm", [Config("cublaslt")])
