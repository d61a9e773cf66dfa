"""explain, configs and warmup: what would run, and getting it ready."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable

import torch

from . import jit
from .arguments import OUT_DTYPES
from .errors import NoCompilerError
from .formats import CONVERSION_KERNELS
from .formats.quantize import quantize
from .formats.scale_layout import check_layout
from .functional import gemm
from .gpu import Gpu, default_device, gpu_of, named_gpu
from .kernels import BACKENDS, backend_named
from .kernels.call import ACTIVATION_DTYPES, GPU_ACTIVATIONS, Problem
from .nn.linear import NVFP4Linear
from .tuning import first_use, selection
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
    problem = Problem(
        max(m, 1), max(n, 1), k or 64, max(batch, 1), activations, out_dtype or torch.bfloat16
    )
    return next(selection.ranked(problem, gpu))


def configs(backend: str) -> list[str]:
    """The names that `config=` accepts for a backend. They may change between releases."""
    return list(backend_named(backend).configs)


def samples_for(activations: Iterable[str], out_dtypes: Iterable[torch.dtype]) -> list[Problem]:
    """A small problem of each kind, which every configuration takes."""
    return [Problem(32, 128, 2048, 1, *kind) for kind in itertools.product(activations, out_dtypes)]


def specs_for(
    gpu: Gpu, problems: Iterable[Problem], backends: Iterable[str] = tuple(BACKENDS)
) -> list[jit.BuildSpec]:
    """Every library that problems of these kinds can need on `gpu`."""
    kernels = list(CONVERSION_KERNELS)
    for problem in problems:
        for backend, config in selection.candidates(problem, gpu, backends):
            kernels += backend.kernels(config, problem, gpu)
    return [kernel.spec(gpu.target) for kernel in dict.fromkeys(kernels)]


def build_for(
    problems: Iterable[Problem], device: torch.device, backend: str, config: str | None
) -> None:
    """Builds at once, in parallel, what these problems would build one by one."""
    gpu = gpu_of(device)
    assert gpu is not None
    kernels = list(CONVERSION_KERNELS)
    for problem in problems:
        choice = selection.requested(problem, gpu, backend, config)
        chosen = BACKENDS[choice.backend]
        kernels += chosen.kernels(chosen.configs[choice.config], problem, gpu)
    prebuild([kernel.spec(gpu.target) for kernel in kernels])


def prebuild(specs: list[jit.BuildSpec]) -> None:
    with contextlib.suppress(NoCompilerError):  # the first call says so, and makes do
        jit.ensure_built(specs)


def layers_of(model: torch.nn.Module) -> list[Problem]:
    """The distinct NVFP4 layers of a model, for one token of the model's own 16-bit type."""
    layers = [module for module in model.modules() if isinstance(module, NVFP4Linear)]
    if not layers:
        raise ValueError(
            f"target must hold an NVFP4Linear, but this {type(model).__name__} has none"
        )
    present = {parameter.dtype for parameter in model.parameters()}
    kinds = [kind for kind in ("bf16", "fp16") if ACTIVATION_DTYPES[kind] in present]
    problems = (
        Problem(
            1,
            layer.weight.shape[0],
            layer.weight.shape[1],
            1,
            "nvfp4" if layer.activations == "nvfp4" else kind,
            ACTIVATION_DTYPES[kind],
        )
        for layer in layers
        for kind in kinds or ("bf16", "fp16")
    )
    return list(dict.fromkeys(problems))


def warmup(target: torch.nn.Module | None = None) -> None:
    """Builds, loads and checks all that selection can return, so that no later call compiles.

    With a model, only what its NVFP4 layers can use. Does nothing on a CPU.
    """
    if target is None:
        _warm(default_device(), samples_for(GPU_ACTIVATIONS, OUT_DTYPES))
        return
    if not isinstance(target, torch.nn.Module):
        raise TypeError(f"target must be a model or None, got {type(target).__name__}")
    kinds = dict.fromkeys((p.activations, p.out_dtype) for p in layers_of(target))
    problems = [problem for kind, dtype in kinds for problem in samples_for([kind], [dtype])]
    devices = {m.weight.device for m in target.modules() if isinstance(m, NVFP4Linear)}
    for device in devices:
        _warm(device, problems)


def _warm(device: torch.device, problems: list[Problem]) -> None:
    gpu = gpu_of(device)
    if gpu is None:
        return
    prebuild(specs_for(gpu, problems))
    # CUDA loads a kernel's code at its first launch.
    ones = torch.ones(problems[0].n, problems[0].k, dtype=torch.float32, device=device)
    weights = quantize(ones, layout="blocked")
    weights.to_layout("linear").dequantize()
    for problem in problems:
        x = ones[: problem.m]
        a = (
            quantize(x)
            if problem.activations == "nvfp4"
            else x.to(ACTIVATION_DTYPES[problem.activations])
        )
        for backend, config in selection.candidates(problem, gpu):
            kernels = backend.kernels(config, problem, gpu)
            if (
                kernels
                and all(kernel.if_usable(device) for kernel in kernels)
                and not first_use.fault(backend.name, config.name, problem, device)
            ):
                gemm(a, weights, out_dtype=problem.out_dtype, config=config.name)
        # Without a compiler, the backends that stand in for ours need their checks too.
        for m in (1, 64, 256):
            selection.usable(dataclasses.replace(problem, m=m), device, "auto", None)
