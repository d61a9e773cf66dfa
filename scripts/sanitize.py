"""Runs every configuration that this GPU takes under compute-sanitizer's four tools."""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.gpu import allocator, gpu_of, required_gpu
from nvfp4_cutlass.kernels import abi
from nvfp4_cutlass.kernels.call import GPU_ACTIVATIONS, Problem
from nvfp4_cutlass.tuning import samples, selection

TOOLS = ("memcheck", "racecheck", "initcheck", "synccheck")
# (M, N, K, batch, layout). Between them they take every route by which scales are loaded.
RAGGED = [
    (37, 200, 2112, 2, "blocked"),
    (5, 75, 1536, 1, "linear"),
    (3, 75, 448, 1, "linear"),
    (3, 75, 464, 1, "linear"),
]
LOGS = Path("report/sanitizer")


def with_lowered_flags(*like: object) -> Callable[[], torch.Tensor]:
    """Stream-K polls flags that nothing has written, by design; see cpp/sm90/stream.cuh."""
    allocate, flag_bytes = allocator(*like), gpu_of(required_gpu()).sm_count * 128

    def new_workspace() -> torch.Tensor:
        workspace = allocate()
        workspace[:flag_bytes] = 0
        return workspace

    return new_workspace


def run_every_configuration(activations: str) -> None:
    device = required_gpu()
    gpu = gpu_of(device)
    for m, n, k, batch, layout in RAGGED:
        a = samples.random_operand(activations, (batch, m, k), layout, device)
        b = nv.quantize(torch.randn(batch, n, k, device=device), layout=layout)
        problem, bias = Problem(m, n, k, batch, activations), torch.ones(n, device=device)
        for backend, config in selection.candidates(problem, gpu):
            if backend.kernels(config, problem, gpu):
                abi.allocator = with_lowered_flags if "streamed" in config.name else allocator
                nv.gemm(a, b, bias=bias, config=config.name)
        torch.cuda.synchronize()
        print(f"ran {problem}", flush=True)


def start(tool: str, activations: str) -> subprocess.Popen[bytes]:
    # Without torch's allocator, each tensor is an allocation whose ends memcheck can see.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"]
    if tool != "initcheck":  # which has to see what torch's kernels write
        command += ["--kernel-name", "kns=nvfp4"]
    command += ["--error-exitcode=1", sys.executable, __file__, activations]
    with (LOGS / f"{tool}-{activations}.txt").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT)


def main() -> int:
    nv.warmup()
    LOGS.mkdir(parents=True, exist_ok=True)
    runs = {"-".join(run): start(*run) for run in itertools.product(TOOLS, GPU_ACTIVATIONS)}
    failed = [name for name, run in runs.items() if run.wait()]
    print(f"See {LOGS} for {', '.join(failed)}" if failed else "All four tools are clean.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(run_every_configuration(sys.argv[1]) if sys.argv[1:] else main())
