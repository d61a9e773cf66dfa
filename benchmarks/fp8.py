"""Times FP8 layers beside cuBLAS on bf16 weights, as `nvfp4-cutlass bench` times NVFP4 ones."""

import statistics

import torch

from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.ops.fp8 import fp8_linear
from nvfp4_cutlass.runtime.device import required_gpu
from nvfp4_cutlass.tuning import timer

LAYERS = [(4096, 4096), (1024, 4096), (14336, 4096), (4096, 14336), (7168, 2048)]
BANDS = [(1, 16), (32, 64, 128, 256), (512, 1024, 4096)]


def time_over_bf16(m: int, n: int, k: int, device: torch.device) -> dict[str, float]:
    """For a scale for each row, and for each block of 128 x 128."""
    x = torch.randn(m, k, device=device).bfloat16()
    data = (torch.randn(n, k, device=device) * 64).to(torch.float8_e4m3fn).view(torch.uint8)
    copies = [data.clone() for _ in range(timer.copies_for(n * k))]
    contenders = {}
    for name, shape in (("rows", (n, 1)), ("blocks", (n // 128, k // 128))):
        scale = (torch.rand(shape, device=device) + 0.5) / 4096
        contenders[name] = lambda i, scale=scale: fp8_linear(x, copies[i], scale, None)
        values = FP8Tensor(data, scale).dequantize()
        expected = x.float() @ values.T
        if not (contenders[name](0) - expected).norm() < 0.004 * expected.norm():
            raise SystemExit(f"The result is wrong for {m}x{n}x{k}, scaled by {name}.")
    dense = [values.bfloat16() for _ in copies]
    times = timer.time_calls({**contenders, "bf16": lambda i: x @ dense[i].T}, len(copies))
    return {name: times[name] / times["bf16"] for name in contenders}


def main() -> None:
    device = required_gpu()
    print(f"{torch.cuda.get_device_name(device)}: our time over cuBLAS's, by rows / by blocks")
    print(f"{'M':>5}", *(f"{f'{n}x{k}':>13}" for n, k in LAYERS))
    for band in BANDS:
        cells = []
        for m in band:
            row = [time_over_bf16(m, n, k, device) for n, k in LAYERS]
            print(f"{m:>5}", *(f"{cell['rows']:6.2f} / {cell['blocks']:.2f}" for cell in row))
            cells += row
        for name in ("rows", "blocks"):
            ratios = [cell[name] for cell in cells]
            mean = statistics.geometric_mean(ratios)
            print(f"      by {name}: geometric mean {mean:.2f}, at worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
