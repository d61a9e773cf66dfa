"""Builds the inputs of GPU MODE's NVFP4 GEMM task, and solves it with custom_kernel."""

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.gpumode import custom_kernel

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
m, n, k, batch = 128, 256, 512, 2


def task_operand(rows: int) -> tuple[torch.Tensor, ...]:
    """Data, scales and permuted scales with the batch last, and the values that they stand for."""
    t = nv.quantize(torch.randn(batch, rows, k, device=device), global_scale=1.0)
    tiles = nv.to_blocked(t.scales).view(batch, rows // 128, k // 64, 32, 4, 4)
    data = t.data.view(torch.float4_e2m1fn_x2).permute(1, 2, 0)
    return data, t.scales.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0), t.dequantize()


a, sfa, sfa_permuted, a_values = task_operand(m)
b, sfb, sfb_permuted, b_values = task_operand(n)
c = torch.empty(batch, m, n, dtype=torch.float16, device=device).permute(1, 2, 0)

custom_kernel((a, b, sfa, sfb, sfa_permuted, sfb_permuted, c))

expected = (a_values @ b_values.mT).permute(1, 2, 0)
torch.testing.assert_close(c.float(), expected, rtol=1e-3, atol=1e-3)
print(f"c {list(c.shape)} matches the reference.")
