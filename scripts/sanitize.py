"""Runs every configuration that this GPU takes under compute-sanitizer's four tools."""

import subprocess
import sys

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.gpu import gpu_of, required_gpu
from nvfp4_cutlass.kernels.call import GPU_ACTIVATIONS, Problem
from nvfp4_cutlass.tuning import samples, selection

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
RAGGED_SHAPES = [(37, 200, 2112, 2), (3, 75, 464, 1)]


def run_every_configuration() -> None:
    device = required_gpu()
    for activations in GPU_ACTIVATIONS:
        for (m, n, k, batch), layout in zip(RAGGED_SHAPES, ("blocked", "linear"), strict=True):
            a = samples.random_operand(activations, (batch, m, k), layout, device)
            b = nv.quantize(torch.randn(batch, n, k, device=device), layout=layout)
            problem = Problem(m, n, k, batch, activations)
            for backend, config in selection.candidates(problem, gpu_of(device)):
                if backend.kernels(config, problem, gpu_of(device)):
                    nv.gemm(a, b, bias=torch.ones(n, device=device), config=config.name)
    torch.cuda.synchronize()


def main() -> int:
    nv.warmup()
    # Without torch's allocator, each tensor is an allocation whose ends memcheck can see.
    prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    runs = {
        tool: subprocess.Popen([*prefix, f"--tool={tool}", sys.executable, __file__, "--inside"])
        for tool in TOOLS
    }
    failed = [tool for tool, run in runs.items() if run.wait()]
    print(f"Reports from: {', '.join(failed)}" if failed else "All four tools are clean.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(run_every_configuration() if "--inside" in sys.argv else main())
