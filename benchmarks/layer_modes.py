"""What quantizing its input costs an NVFP4Linear."""

import functools

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime.device import required_gpu
from nvfp4_cutlass.tuning import samples, timer

SIZE = 4096
TOKENS = [1, 8, 32, 64, 1024]
MODES = {
    "16bit": {},
    "nvfp4, calibrated": {"activations": "nvfp4", "input_scale": 0.002},
    "nvfp4, dynamic": {"activations": "nvfp4"},
}


def call(layers: list[nv.NVFP4Linear], x: torch.Tensor, copy: int) -> torch.Tensor:
    return layers[copy](x)


@torch.no_grad()
def main() -> None:
    device = required_gpu()
    print(f"{torch.cuda.get_device_name(device)}, {SIZE} x {SIZE}, microseconds")
    weight = samples.random_nvfp4((SIZE, SIZE), "linear", device)
    copies = timer.copies_for(weight.nbytes)
    layers = {
        name: [nv.NVFP4Linear(weight.clone(), **mode) for _ in range(copies)]
        for name, mode in MODES.items()
    }
    for m in TOKENS:
        x = torch.randn(m, SIZE, device=device).bfloat16()
        calls = {name: functools.partial(call, each, x) for name, each in layers.items()}
        times = timer.time_calls(calls, copies)
        cells = (f"{name} {time:.1f} ({time / times['16bit']:.2f})" for name, time in times.items())
        print(f"M = {m}:", "; ".join(cells), flush=True)


if __name__ == "__main__":
    main()
