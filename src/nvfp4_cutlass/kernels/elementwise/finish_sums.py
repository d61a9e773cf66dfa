"""The epilogue on its own, for GEMMs that cannot fuse it; see cpp/elementwise/finish.cuh."""

import torch

from ...runtime.kernel import Kernel
from ...runtime.placeholders import address_of
from ...runtime.steps import Steps
from ..base import abi
from ..base.call import Call

KERNEL = Kernel("finish_sums", "elementwise/finish.cuh", "finish::run", abi.GemmArgs)
# The most that one piece of decoded operand, or of float32 sums, may take.
SCRATCH_BYTES = 128 << 20


def finish(steps: Steps, sums: torch.Tensor, call: Call) -> None:
    """Fills call.out from contiguous float32 sums of its shape."""
    if KERNEL.is_usable(steps.device):
        abi.launch(steps, KERNEL, call, workspace=address_of(sums))
    else:
        steps.in_torch(finish_in_pytorch, sums, call)


def finish_in_pytorch(sums: torch.Tensor, call: Call) -> None:
    """Applies the scales and the bias to real tensors, and overwrites `sums`."""
    bias, alpha = call.epilogue.bias, call.epilogue.alpha
    multiplier = sums.new_full((1, 1, 1), call.host_alpha)
    if alpha is not None:
        multiplier = multiplier * alpha.float()
    if call.b.global_scale is not None:
        multiplier = multiplier * call.b.global_scale[:, None].float()
    if call.a.global_scale is not None:
        sums *= call.a.global_scale[..., None].float()
    sums *= multiplier
    if bias is not None:
        sums += bias[:, None].float()
    call.out.copy_(sums)
