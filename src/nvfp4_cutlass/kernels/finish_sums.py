"""The epilogue on its own, for GEMMs that cannot fuse it; see cpp/finish_sums.cuh."""

import torch

from . import abi
from .call import Call
from .config import Config

KERNEL = abi.gemm_kernel("finish_sums", "finish_sums.cuh", "finish_sums::run")
# The most that one piece of decoded operand, or of float32 sums, may take.
SCRATCH_BYTES = 128 << 20


def finish(sums: torch.Tensor, call: Call) -> None:
    """Fills call.out from contiguous float32 sums of its shape."""
    if launch := KERNEL.if_usable(sums.device):
        abi.bind(launch, call, Config("any"))(call.addresses(), call.host_alpha, sums.data_ptr())
    else:
        finish_in_pytorch(sums, call)


def finish_in_pytorch(sums: torch.Tensor, call: Call) -> None:
    """Overwrites `sums`."""
    multiplier = sums.new_full((1, 1, 1), call.host_alpha)
    if call.alpha is not None:
        multiplier = multiplier * call.alpha.float()
    if call.b.global_scale is not None:
        multiplier = multiplier * call.b.global_scale[:, None].float()
    if call.a.global_scale is not None:
        sums *= call.a.global_scale[..., None].float()
    sums *= multiplier
    if call.bias is not None:
        sums += call.bias[:, None].float()
    call.out.copy_(sums)
