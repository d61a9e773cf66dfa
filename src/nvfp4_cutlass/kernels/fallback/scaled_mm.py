"""NVFP4 x NVFP4 through torch's scaled_mm, which is cuBLASLt. Needs Blackwell, but no nvcc."""

import torch

from ...formats.matrix import Matrix
from ...runtime.steps import Steps
from ...runtime.torch_private import nvfp4_scaled_mm
from ..base.call import Call
from ..base.config import Config
from ..cutlass.block_scaled import with_blocked_scales
from ..elementwise import finish_sums
from ..elementwise.finish_fusion import Unfused


class ScaledMm(Unfused[Config]):
    archs = range(100, 1000)
    hardware = "a Blackwell GPU"
    activations = ("nvfp4",)
    k_multiple = 32
    n_multiple = 16
    scale_layout = "blocked"

    def add_plain_steps(self, steps: Steps, call: Call, config: Config) -> None:
        call = call.aligned(steps, code_bytes=16, scale_bytes=1)
        for batch in range(call.problem.batch):
            one = call.part(slice(batch, batch + 1))
            weights, weight_scales = _operand(steps, one.b)
            for part in one.by_tokens(finish_sums.SCRATCH_BYTES // 4):
                tokens, token_scales = _operand(steps, part.a)
                sums = steps.scratch(part.out.shape, torch.float32)
                operands = (tokens, weights.t(), token_scales, weight_scales)
                steps.in_torch(nvfp4_scaled_mm, *operands, sums[0])
                finish_sums.finish(steps, sums, part)


def _operand(steps: Steps, matrix: Matrix) -> tuple[torch.Tensor, torch.Tensor]:
    data, scales = matrix.data[0], with_blocked_scales(steps, matrix).scales
    assert scales is not None
    return steps.contiguous(data).view(torch.float4_e2m1fn_x2), scales[0].view(torch.float8_e4m3fn)


SCALED_MM = ScaledMm("scaled_mm", [Config("cublaslt")])
