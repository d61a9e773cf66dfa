import math

import pytest
import torch
from oracle import NAN_SCALE, assert_product, block, poisoned, random_bytes, values_of

from nvfp4_cutlass.gpumode import custom_kernel

GEMV_MKL = [
    (128, 256, 1), (128, 1536, 1), (128, 3072, 1), (256, 7168, 1), (2432, 4608, 2),
    (384, 7168, 2), (512, 512, 2), (512, 4096, 2), (512, 1536, 2),
]  # fmt: skip
GEMM_MNKL = [
    (128, 256, 256, 1), (128, 1536, 7168, 1), (128, 3072, 1536, 1), (256, 7168, 256, 1),
    (256, 7168, 2048, 1), (2304, 4608, 7168, 1), (384, 7168, 2304, 1), (512, 512, 7168, 1),
    (512, 4096, 512, 1), (512, 1536, 7168, 1),
    (128, 256, 256, 3), (256, 512, 1536, 2), (130, 70, 320, 2),
]  # fmt: skip


def task_operand(rows, k, batch, device):
    """Data, linear scales and permuted scales as the tasks lay them out, and the exact values."""
    data, scales = random_bytes((batch, rows, k), device, scale_bytes=(0x20, 0x39))
    tiles = block(scales, NAN_SCALE).view(batch, math.ceil(rows / 128), -1, 32, 4, 4)
    return (
        data.view(torch.float4_e2m1fn_x2).permute(1, 2, 0),
        scales.cpu().view(torch.float8_e4m3fn).permute(1, 2, 0),
        tiles.view(torch.float8_e4m3fn).permute(3, 4, 1, 5, 2, 0),
        values_of(data, scales),
    )


def task(m, b_rows, n, k, batch, device):
    a, sfa, sfa_permuted, a_values = task_operand(m, k, batch, device)
    b, sfb, sfb_permuted, b_values = task_operand(b_rows, k, batch, device)
    c = poisoned((batch, m, n), torch.float16, device).permute(1, 2, 0)
    return [a, b, sfa, sfb, sfa_permuted, sfb_permuted, c], a_values, b_values[:, :n]


def solve_and_check(data, a_values, b_values):
    c = custom_kernel(tuple(data))
    assert c is data[-1]
    assert_product(c.permute(2, 0, 1), a_values, b_values)
    torch.testing.assert_close(
        c.permute(2, 0, 1).double(), a_values @ b_values.mT, rtol=1e-3, atol=1e-3
    )


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize("b_rows", [1, 128])
@pytest.mark.parametrize(("m", "k", "batch"), GEMV_MKL)
def test_gemv_task(device, m, k, batch, b_rows):
    solve_and_check(*task(m, b_rows, 1, k, batch, device))


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize(("m", "n", "k", "batch"), GEMM_MNKL)
def test_gemm_task(device, m, n, k, batch):
    solve_and_check(*task(m, n, n, k, batch, device))


def test_permuted_scales_in_another_memory_order(device):
    data, *values = task(256, 256, 256, 128, 2, device)
    data[4], data[5] = data[4].contiguous(), data[5].contiguous()
    solve_and_check(data, *values)


@pytest.mark.parametrize(
    ("slot", "change", "message"),
    [
        (6, lambda c: c[:, :5], r"c must have shape \[128, 128, 1\]"),
        (1, lambda b: b[:, :32], r"b must have shape \[N, 64, 1\]"),
        (4, lambda s: s.flatten(), "sfa_permuted must have shape"),
        (0, lambda a: a[..., 0], r"a must have shape \[rows, cols, L\]"),
    ],
)
def test_bad_input(slot, change, message):
    data, *_ = task(128, 128, 128, 128, 1, "cpu")
    data[slot] = change(data[slot])
    with pytest.raises(ValueError, match=message):
        custom_kernel(data)
    assert data[6].isnan().all()
