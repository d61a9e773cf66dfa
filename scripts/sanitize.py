"""Runs every configuration that this GPU takes under compute-sanitizer's four tools."""

import argparse
import functools
import itertools
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.dispatch import first_use, selection, tables
from nvfp4_cutlass.formats.dtypes import DTYPES
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.call import GPU_ACTIVATIONS, Problem
from nvfp4_cutlass.kernels.experts import expert_gemv
from nvfp4_cutlass.kernels.hopper import sm90_grouped, sm90_grouped_8bit
from nvfp4_cutlass.ops.fp8 import fp8_linear
from nvfp4_cutlass.runtime import plan, planner
from nvfp4_cutlass.runtime.device import STAND_INS, Gpu, allocator, gpu_of, required_gpu
from nvfp4_cutlass.tuning import samples

TOOLS = ("racecheck", "memcheck", "initcheck", "synccheck")  # the slowest first
# (M, N, K, batch, layout). Between them they take every route by which scales are loaded. A K over
# 2048 makes every ring wrap round.
RAGGED = [
    (37, 200, 2112, 2, "blocked"),
    (9, 75, 2368, 1, "linear"),
    (5, 75, 1536, 1, "linear"),
    (3, 75, 448, 1, "linear"),
    (3, 75, 464, 1, "linear"),
    (9, 75, 2144, 1, "linear"),
]
MANY_TOKENS = (1101, 2112)  # M and K, at which a CTA rounds several tokens
FUSED_K = 448  # this one also runs with a gate, and with a residual
# (tokens, top-k, H, I): with and without a launch of the sort, and with ragged rows of scales.
LAYERS = [(3, 2, 2112, 192), (150, 3, 768, 320)]
EXPERTS = 5
# (M, N, K, the scales' shape): for each row, and for blocks of 128 x 128.
FP8_LAYERS = [(37, 200, 2064, (200, 1)), (9, 200, 2064, (2, 17))]
LOGS = Path("report/sanitizer")
KINDS = (*GPU_ACTIVATIONS, "8bit")  # The last is bf16, for the backends that round it.
GPU_BYTES_PER_RUN = 12 << 30
HOST_BYTES_PER_RUN = 24 << 30


class Share(NamedTuple):
    """Says what one process runs. The tools' memory grows as kernels run, so it takes one part."""

    kind: str
    part: int
    parts: int
    backends: list[str]

    @property
    def format(self) -> str:
        return "bf16" if self.kind == "8bit" else self.kind

    @property
    def mode(self) -> str:
        return "8bit" if self.kind == "8bit" else "16bit"


def with_lowered_flags(config: str, *like: object) -> Callable[[], torch.Tensor]:
    """Kernels that share a tile poll flags that nothing has written; see cpp/common/flag.cuh."""
    allocate, flag_bytes = allocator(*like), gpu_of(required_gpu()).sm_count * 128

    if like[1] != torch.uint8:  # the result
        return allocate

    def new_workspace() -> torch.Tensor:
        workspace = allocate()
        # Only the exact sm90 kernels have their flags first in the call's scratch.
        workspace[: None if config.startswith("sm80") or "8bit" in config else flag_bytes] = 0
        return workspace

    return new_workspace


def allocator_for(config: str) -> Callable[..., Callable[[], torch.Tensor]]:
    is_split = config.startswith("sm80") and "_split" in config
    uses_flags = is_split or config.endswith(("_streamed", "_assisted"))
    return functools.partial(with_lowered_flags, config) if uses_flags else allocator


def with_scales_in_whole_words(weight: nv.NVFP4Tensor) -> nv.NVFP4Tensor:
    """memcheck counts all four bytes of a cp.async that asks for only the first few of a word."""
    scales = weight.scales.view(torch.uint8)
    padded = torch.nn.functional.pad(scales.flatten(), (0, -scales.numel() % 4))
    same = padded[: scales.numel()].view_as(scales)
    return nv.NVFP4Tensor(weight.data, same, weight.global_scale, weight.layout)


def is_worth_running(backend: str, config: str, problem: Problem) -> bool:
    if config == "cublas":
        # With aligned rows cuBLAS stores by TMA, which initcheck does not count as a write.
        return problem.n % 8 != 0
    # Triton compiles anew for each shape.
    return backend != "reference" and (backend != "triton" or problem.batch > 1)


def configurations_in(share: Share, problem: Problem, gpu: Gpu) -> list[str]:
    """Configurations of one tile share a kernel, and so a part."""
    tiles = defaultdict(list)
    may_round = share.kind == "8bit"
    problem = replace(problem, may_round=may_round)
    for backend, config in selection.candidates(problem, gpu, share.backends):
        if backend.rounds == may_round and is_worth_running(backend.name, config.name, problem):
            tiles[backend.name, tuple(backend.kernels(config, problem, gpu))].append(config.name)
    return [name for names in list(tiles.values())[share.part :: share.parts] for name in names]


def run_configurations(share: Share) -> None:
    device, activations, mode = required_gpu(), share.format, {"activations": share.mode}
    gpu = gpu_of(device)
    for m, n, k, batch, layout in RAGGED:
        a = samples.random_operand(activations, (batch, m, k), layout, device)
        # The first rows have only small scales, which the 8-bit kernels then read ahead.
        sizes = torch.logspace(-3, 0, n, device=device)[:, None]
        b = nv.quantize(torch.randn(batch, n, k, device=device) * sizes, layout=layout)
        b.to_layout("blocked").to_layout("linear").dequantize()
        b = with_scales_in_whole_words(b)
        problem, bias = Problem(m, n, k, batch, activations), torch.ones(n, device=device)
        gated = replace(problem, features=frozenset(["gate"]), may_round=share.kind == "8bit")
        fused = {config.name for _, config in selection.candidates(gated, gpu)}
        for config in configurations_in(share, problem, gpu):
            plan.allocator = allocator_for(config)
            nv.gemm(a, b, bias=bias, config=config, **mode)
            if k == FUSED_K and config in fused:
                nv.gated_gemm(a[0], b[0], b[0], up_bias=bias, config=config, **mode)
                nv.gemm(a, b[:, 1:], residual=bias[1:].repeat(1, m, 1), config=config, **mode)
        torch.cuda.synchronize()
        print(f"ran {problem}", flush=True)
    plan.allocator = allocator_for("sm80_split") if gpu.is_stand_in else allocator  # It may split.
    if share.kind in ("fp16", "bf16") and share.part == 0:
        run_w4a4_layers(DTYPES[activations], device)
    if share.kind == "8bit":
        x = torch.randn(MANY_TOKENS, device=device).bfloat16()
        nv.gemm(x, samples.random_nvfp4((4096, x.shape[1]), "linear", device), **mode)
    run_groups(share, device)
    if activations != "nvfp4":
        run_fp8(share, device)


def run_w4a4_layers(dtype: torch.dtype, device: torch.device) -> None:
    for layout in ("linear", "blocked"):
        # A layer may copy its scales and lose their padding, so these fill whole words without it.
        weight = samples.random_nvfp4((74, 416), layout, device)
        for m, input_scale in itertools.product((1, 101), (0.01, None)):
            layer = nv.NVFP4Linear(weight, activations="nvfp4", input_scale=input_scale)
            layer(torch.randn(m, 416, device=device).to(dtype))
    torch.cuda.synchronize()
    print("ran layers that quantize their input", flush=True)


def run_fp8(share: Share, device: torch.device) -> None:
    dtype = DTYPES[share.format]
    for m, n, k, scale_shape in FP8_LAYERS:
        x = torch.randn(m, k, device=device).to(dtype)
        data = torch.randint(0, 127, (n, k), dtype=torch.uint8, device=device)
        scale, bias = torch.rand(scale_shape, device=device), torch.ones(n, device=device)
        problem = Problem(m, n, k, 1, share.format, dtype, weights="fp8")
        if scale_shape[1] > 1:
            problem = replace(problem, scale_block=(128, 128))
        for config in configurations_in(share, problem, gpu_of(device)):
            plan.allocator = allocator_for(config)
            fp8_linear(x, data, scale, bias, config, share.mode)
        torch.cuda.synchronize()
        print(f"ran FP8 {m}x{n}x{k}", flush=True)


def as_tuned(choice: selection.Choice) -> Callable[[Problem, Gpu], tuple[str, str] | None]:
    """Returns a lookup that makes `choice` serve both products of an expert layer."""
    return lambda problem, gpu: None if problem.top_k else (choice.backend, choice.config)


def run_groups(share: Share, device: torch.device) -> None:
    activations = share.format
    gpu, dtype = gpu_of(device), DTYPES.get(activations, torch.bfloat16)
    mode = "nvfp4" if activations == "nvfp4" else share.mode
    for tokens, top_k, hidden, inner in LAYERS:
        up, down = (
            samples.random_nvfp4((EXPERTS, *shape), "linear", device)
            for shape in ((inner, hidden), (hidden, inner))
        )
        x, a = (
            torch.randn(tokens, hidden, device=device).to(dtype),
            samples.random_operand(activations, (tokens, hidden), "linear", device),
        )
        ids = torch.randint(-1, EXPERTS, (tokens, top_k), device=device)
        ends = samples.random_ends(tokens - 1, EXPERTS, device)
        problem = Problem(tokens, inner, hidden, 1, activations).in_groups(EXPERTS)
        for config, copies in itertools.product(configurations_in(share, problem, gpu), (0, 1)):
            nv.grouped_gemm(a, up, ends, config=config, activations=share.mode)
            choice = selection.Choice(selection.requested_backend("auto", config), config)
            planner.forget_plans()
            with (
                mock.patch.object(expert_gemv.EXPERT_GEMV, "can_read", return_value=False),
                mock.patch.object(sm90_grouped_8bit, "speeds_up_layer", return_value=True),
                mock.patch.object(tables, "lookup", as_tuned(choice)),
                mock.patch.object(sm90_grouped, "is_quicker_with_copies", return_value=copies),
            ):
                nv.moe(x, up, up, down, ids, ids.float(), activations=mode)
        planner.forget_plans()
        nv.moe(x, up, up, down, ids, ids.float(), activations=mode)
        nv.gated_gemm(a, up[0], up[1], out_scale=1.0)
        torch.cuda.synchronize()
        print(f"ran {problem}", flush=True)


def is_clean(run: tuple[str, str, str]) -> bool:
    tool, kind, part = run
    # Without torch's allocator, each tensor is an allocation whose ends memcheck can see.
    command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"]
    if tool != "initcheck":  # which has to see what torch's kernels write
        command += ["--kernel-name", "kns=nvfp4", "--kernel-name", "kne=gemm_kernel"]
    command += [
        "--error-exitcode=1",
        sys.executable,
        __file__,
        *sys.argv[1:],
        "--share",
        kind,
        part,
    ]
    with (LOGS / f"{tool}-{kind}-{part}.txt").open("w") as log:
        status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
    print(f"{log.name}: {f'exit status {status}' if status else 'clean'}", flush=True)
    return status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--parts", type=int, default=4, help="processes for each tool and input")
    parser.add_argument("--ptx", action="store_true", help="run the sm_80 builds, through PTX")
    parser.add_argument("--share", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.ptx:
        STAND_INS[required_gpu()] = gpu_of(required_gpu()).standing_in_for(80)
        first_use.TESTED_ARCHS.add(80)  # Under the tools, the checks would take far too long.
    if given.share:
        run_configurations(Share(given.share[0], int(given.share[1]), given.parts, given.backends))
        return 0
    nv.warmup()
    LOGS.mkdir(parents=True, exist_ok=True)
    kinds = GPU_ACTIVATIONS if given.ptx else KINDS
    runs = list(itertools.product(TOOLS, kinds, map(str, range(given.parts))))
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fit = min(torch.cuda.mem_get_info()[0] // GPU_BYTES_PER_RUN, host_bytes // HOST_BYTES_PER_RUN)
    with ThreadPoolExecutor(max(1, fit)) as pool:
        verdicts = dict(zip(runs, pool.map(is_clean, runs), strict=True))
    failed = ["-".join(run) for run, clean in verdicts.items() if not clean]
    print(f"See {LOGS} for {', '.join(failed)}" if failed else "All four tools are clean.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
