"""Times the scale reformat and `quantize`, each beside a device copy that moves as many bytes."""

from collections.abc import Callable

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime.device import required_gpu
from nvfp4_cutlass.tuning import timer

SCALES = (7168, 1024)
SIZE = 8192


def report(
    name: str, convert: Callable[[torch.Tensor], object], source: torch.Tensor, written: int
):
    count = max(3, timer.copies_for(source.nbytes))
    sources = [source.clone() for _ in range(count)]
    half = (source.nbytes + written) // 2  # a copy reads and writes each byte
    plain = [torch.zeros(half, dtype=torch.uint8, device=source.device) for _ in range(count)]
    times = timer.time_calls(
        {"ours": lambda i: convert(sources[i]), "copy": lambda i: plain[i].clone()}, count
    )
    ratio = times["ours"] / times["copy"]
    print(f"{name:<44}{times['ours']:8.1f} us, copy {times['copy']:6.1f} us, ratio {ratio:.2f}")


def main() -> None:
    device = required_gpu()
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    scales = torch.randint(127, SCALES, dtype=torch.uint8, device=device)
    report(f"to_blocked, {SCALES[0]}x{SCALES[1]}", nv.to_blocked, scales, scales.nbytes)
    blocked = nv.to_blocked(scales)
    report("from_blocked", lambda x: nv.from_blocked(x, *SCALES), blocked, scales.nbytes)

    global_scale = torch.full((), 0.002, device=device)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        values = torch.randn(SIZE, SIZE, dtype=dtype, device=device)
        for layout in ("linear", "blocked"):
            report(
                f"quantize, {SIZE}x{SIZE} {dtype}, {layout}",
                lambda x, layout=layout: nv.quantize(x, global_scale, layout=layout),
                values,
                values.numel() * 9 // 16,
            )


if __name__ == "__main__":
    main()
