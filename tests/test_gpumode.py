import math

import pytest
import torch

from nvfp4_cutlass.gpumode import custom_kernel
from tests.support.oracle import NAN_SCALE, assert_product, block, poisoned, random_bytes, values_of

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
DUAL_MNKL = [
    (256, 512, 256, 1), (130, 72, 320, 2), (1536, 512, 7168, 1), (3072, 1024, 1536, 1),
    (7168, 1024, 256, 1), (7168, 2304, 2048, 1), (4608, 384, 7168, 1), (7168, 384, 2304, 1),
    (512, 768, 7168, 1), (4096, 768, 512, 1),
]  # fmt: skip
GROUP_MNK = [
    ([96, 128], [128, 256], [256, 512]), ([256, 72], [512, 384], [256, 256]),
    ([128, 128], [128, 256], [512, 256]), ([80, 128, 256], [384, 256, 128], [256, 512, 256]),
    ([64, 72, 96], [128, 384, 512], [512, 512, 256]),
    ([64, 256, 128], [768, 128, 256], [512, 256, 512]),
    ([128, 128, 64], [256, 512, 512], [768, 256, 768]),
    ([128] * 4, [128] * 4, [512, 256, 512, 256]),
    ([40, 56, 384, 512], [512, 384, 256, 128], [256] * 4),
    ([512, 384, 256, 128], [256] * 4, [512, 768, 512, 768]),
    ([], [], []),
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


# One of our own shapes has an N that Blackwell's kernels refuse; the tasks have none.
@pytest.mark.filterwarnings("ignore:.*needs N to be a multiple of 8, got 70")
@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize(("m", "n", "k", "batch"), GEMM_MNKL)
def test_gemm_task(device, m, n, k, batch):
    if device.type == "cpu":
        m = min(m, 512)  # the float64 check of more takes half a minute
    solve_and_check(*task(m, n, n, k, batch, device))


def dual_task(m, n, k, batch, device):
    operands = [task_operand(rows, k, batch, device) for rows in (m, n, n)]
    for data, scales, _, values in operands:  # the task's codes are 1.5 at most
        data.view(torch.uint8).bitwise_and_(0xBB)
        linear = scales.to(device).view(torch.uint8).permute(2, 0, 1)
        values.copy_(values_of(data.view(torch.uint8).permute(2, 0, 1), linear))
    codes, scales, permuted, values = zip(*operands, strict=True)
    c = poisoned((batch, m, n), torch.float16, device).permute(1, 2, 0)
    return [*codes, *scales, *permuted, c], values


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize(("m", "n", "k", "batch"), DUAL_MNKL)
def test_dual_task(device, m, n, k, batch):
    m = m if device.type == "cuda" else min(m, 256)  # a CPU would take a minute over them all
    data, (a, b1, b2) = dual_task(m, n, k, batch, device)
    assert custom_kernel(tuple(data)) is data[-1]
    exact = torch.nn.functional.silu(a @ b1.mT) * (a @ b2.mT)
    torch.testing.assert_close(data[-1].permute(2, 0, 1).double(), exact, rtol=1e-3, atol=1e-3)


def group_task(ms, ns, ks, device):
    sizes = [(m, n, k, 1) for m, n, k in zip(ms, ns, ks, strict=True)]
    tasks = [task(m, n, n, k, 1, device) for m, n, k, _ in sizes]
    lists = [[tuple(t[0][i] for i in at) for t in tasks] for at in ((0, 1, 6), (2, 3), (4, 5))]
    return [*lists, sizes], [a @ b.mT for _, a, b in tasks]


@pytest.mark.filterwarnings("error::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize(("ms", "ns", "ks"), GROUP_MNK)
def test_group_task(device, ms, ns, ks):
    data, products = group_task(ms, ns, ks, device)
    for c, given, exact in zip(custom_kernel(tuple(data)), data[0], products, strict=True):
        assert c is given[2]
        torch.testing.assert_close(c.permute(2, 0, 1).double(), exact, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("slot", "last", "error", "message"),
    [
        (3, [(64, 128, 512, 1)], ValueError, r"in group 1, \(m, n, k, l\) is \(64, 128, 512, 1\)"),
        (3, [], ValueError, "there are 2 groups, but 1 of"),
        (2, [(None, None)], TypeError, "in group 1, sfa_permuted must be a tensor"),
        (2, [None], TypeError, "permuted scales must hold tuples of 2"),
    ],
)
def test_a_bad_group_stops_them_all(slot, last, error, message):
    data, _ = group_task([64, 64], [128, 128], [256, 256], "cpu")
    data[slot][1:] = last
    with pytest.raises(error, match=message):
        custom_kernel(data)
    assert data[0][0][2].isnan().all()


def test_a_bad_dual_or_unknown_task():
    data, _ = dual_task(16, 128, 256, 1, "cpu")
    with pytest.raises(ValueError, match=r"7 items .* 10 for the dual .* got 9"):
        custom_kernel(data[1:])
    data[8] = data[8][..., :2, :]
    with pytest.raises(ValueError, match="sfb2_permuted must have shape"):
        custom_kernel(data)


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
