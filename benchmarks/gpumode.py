"""Checks, then times, GPU MODE's dual and group tasks on their own benchmark shapes.

The B200 column is not ours: it has the best times in the worklogs of gau-nernst/gpu-mode-kernels,
for kernels written for these shapes alone. `nvfp4-cutlass bench` has the GEMM and GEMV tasks.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.gpumode import custom_kernel
from nvfp4_cutlass.runtime.device import required_gpu
from nvfp4_cutlass.tuning import samples, timer

# (The rows of each group, N, K), and the published microseconds.
DUAL = {
    ((256,), 4096, 7168): 12.4,
    ((512,), 4096, 7168): 16.4,
    ((256,), 3072, 4096): 9.43,
    ((512,), 3072, 7168): 16.3,
}
GROUP = {
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168): 27.9,
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048): 19.4,
    ((192, 320), 3072, 4096): 8.48,
    ((128, 384), 4096, 1536): 6.43,
}
Shape = tuple[tuple[int, ...], int, int]
Task = tuple[tuple[Any, ...], Callable[[], list[torch.Tensor]]]  # its data, and the right results


class Operand:
    """Random values, laid out as the tasks do. Scales are small, so that fp16 holds the results."""

    def __init__(self, rows: int, k: int, device: torch.device) -> None:
        made = samples.random_nvfp4((1, rows, k), "linear", device)
        self._tensor = nv.NVFP4Tensor(made.data, made.scales - 0x20).to_layout("blocked")
        self.codes = made.data.view(torch.float4_e2m1fn_x2).permute(1, 2, 0)
        tiles = self._tensor.scales.view(torch.float8_e4m3fn).view(1, -1, k // 64, 32, 4, 4)
        self.scales = tiles.permute(3, 4, 1, 5, 2, 0)

    def __matmul__(self, other: "Operand") -> torch.Tensor:
        left, right = (each._tensor.dequantize(torch.float64)[0] for each in (self, other))
        return left @ right.T


def output(m: int, n: int, device: torch.device) -> torch.Tensor:
    return torch.full((1, m, n), torch.nan, dtype=torch.float16, device=device).permute(1, 2, 0)


def dual(shape: Shape, device: torch.device) -> Task:
    (m,), n, k = shape
    a, b1, b2 = operands = [Operand(rows, k, device) for rows in (m, n, n)]
    codes, scales = [x.codes for x in operands], [x.scales for x in operands]
    data = (*codes, None, None, None, *scales, output(m, n, device))
    return data, lambda: [torch.nn.functional.silu(a @ b1) * (a @ b2)]


def group(shape: Shape, device: torch.device) -> Task:
    rows, n, k = shape
    pairs = [(Operand(m, k, device), Operand(n, k, device)) for m in rows]
    tensors = [(a.codes, b.codes, output(len(a.codes), n, device)) for a, b in pairs]
    data = (tensors, None, [(a.scales, b.scales) for a, b in pairs], [(m, n, k, 1) for m in rows])
    return data, lambda: [a @ b for a, b in pairs]


def check(task: Task) -> None:
    results = custom_kernel(task[0])
    for c, exact in zip(
        results if isinstance(results, list) else [results], task[1](), strict=True
    ):
        torch.testing.assert_close(c[..., 0].double(), exact, rtol=1e-3, atol=1e-3)


def microseconds(make: Callable[[Shape, torch.device], Task], shape: Shape) -> float:
    rows, n, k = shape
    weight_bytes = max(2, len(rows)) * n * k * 9 // 16
    tasks = [make(shape, required_gpu()) for _ in range(timer.copies_for(weight_bytes))]
    check(tasks[0])
    return timer.time_calls({"": lambda copy: custom_kernel(tasks[copy][0])}, len(tasks))[""]


def main() -> None:
    print(f"{torch.cuda.get_device_name(required_gpu())}, microseconds")
    print(f"{'':<58}{'here':>8}  published for a B200")
    for make, published in ((dual, DUAL), (group, GROUP)):
        times = {shape: microseconds(make, shape) for shape in published}
        for (rows, n, k), time in times.items():
            name = f"{make.__name__} {','.join(map(str, rows))} x {n} x {k}"
            print(f"{name:<58}{time:8.1f}{published[rows, n, k]:8.1f}")
        ours, theirs = (statistics.geometric_mean(each.values()) for each in (times, published))
        print(f"{make.__name__ + ', geometric mean':<58}{ours:8.1f}{theirs:8.1f}", flush=True)


if __name__ == "__main__":
    main()
