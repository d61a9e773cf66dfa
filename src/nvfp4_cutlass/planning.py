"""explain, configs and warmup: what would run, and getting it ready."""

from collections.abc import Iterable

import torch

from . import jit
from .arguments import OUT_DTYPES
from .formats import CONVERSION_KERNELS
from .formats.quantize import quantize
from .formats.scale_layout import check_layout
from .functional import gemm
from .gpu import Gpu, Kernel, default_device, gpu_of, named_gpu
from .kernels import BACKENDS, backend_named
from .kernels.call import ACTIVATION_DTYPES, GPU_ACTIVATIONS, Problem
from .tuning import selection
from .tuning.selection import Choice


def explain(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    activations: str = "nvfp4",
    layout: str = "linear",
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
    sm_count: int | None = None,
) -> Choice:
    """What gemm would choose, as `.backend` and `.config`. Needs no GPU and builds nothing.

    `arch` is "sm_90", "sm_100" and so on. By default it is the current GPU's, or else the CPU.
    """
    for name, count in (("m", m), ("n", n), ("k", k), ("batch", batch)):
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, got {count!r}")
    if k % 16:
        raise ValueError(f"k must be a multiple of 16, got {k}")
    if activations not in GPU_ACTIVATIONS:
        raise ValueError(f"activations must be 'nvfp4', 'fp16' or 'bf16', got {activations!r}")
    check_layout(layout)
    if out_dtype is not None and out_dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, got {out_dtype}")
    if sm_count is not None and (not isinstance(sm_count, int) or sm_count < 1):
        raise ValueError(f"sm_count must be a positive whole number, got {sm_count!r}")
    gpu = gpu_of(default_device()) if arch is None else named_gpu(arch)
    if gpu and sm_count:
        gpu = Gpu(gpu.arch, sm_count)
    problem = Problem(max(m, 1), max(n, 1), k or 64, max(batch, 1), activations)
    return selection.choose(problem, gpu)


def configs(backend: str) -> list[str]:
    """The names that `config=` accepts for a backend. They may change between releases."""
    return list(backend_named(backend).configs)


def _runnable(gpu: Gpu, activations: tuple[str, ...]) -> list[tuple[str, Choice, list[Kernel]]]:
    return [
        (kind, Choice(backend.name, config.name), backend.kernels(config, kind, gpu))
        for kind in activations
        for backend in BACKENDS.values()
        if backend.refusal(Problem(1, 128, 256, 1, kind), gpu) is None
        for config in backend.configs_for(kind, gpu)
    ]


def specs_for(gpu: Gpu, activations: tuple[str, ...] = GPU_ACTIVATIONS) -> list[jit.BuildSpec]:
    """Every library that a call on `gpu` can need."""
    kernels = list(CONVERSION_KERNELS)
    kernels += [kernel for _, _, needed in _runnable(gpu, activations) for kernel in needed]
    return [kernel.spec(gpu.target) for kernel in dict.fromkeys(kernels)]


def choice_for(
    problem: Problem, device: torch.device, backend: str = "auto", config: str | None = None
) -> Choice:
    return selection.choose(problem, gpu_of(device), backend, config)


def build_for(
    problems: Iterable[Problem], device: torch.device, backend: str, config: str | None
) -> None:
    """Builds at once, in parallel, what these problems would build one by one."""
    gpu = gpu_of(device)
    assert gpu is not None
    kernels = list(CONVERSION_KERNELS)
    for problem in problems:
        choice = choice_for(problem, device, backend, config)
        chosen = BACKENDS[choice.backend]
        kernels += chosen.kernels(chosen.configs[choice.config], problem.activations, gpu)
    jit.ensure_built([kernel.spec(gpu.target) for kernel in kernels])


def warmup(target: torch.nn.Module | None = None) -> None:
    """Builds and loads all that selection can return on the current GPU, so that no later call
    compiles. Does nothing without a GPU.
    """
    device = default_device()
    gpu = gpu_of(device)
    if gpu is None:
        return
    activations = GPU_ACTIVATIONS
    jit.ensure_built(specs_for(gpu, activations))
    # CUDA loads a kernel's code at its first launch.
    ones = torch.ones(128, 256, device=device)
    weights = quantize(ones, layout="blocked")
    weights.to_layout("linear").dequantize()
    for kind, choice, kernels in _runnable(gpu, activations):
        if kernels:
            a = weights if kind == "nvfp4" else ones.to(ACTIVATION_DTYPES[kind])
            gemm(a, weights, backend=choice.backend, config=choice.config)
