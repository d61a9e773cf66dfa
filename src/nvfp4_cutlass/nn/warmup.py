"""warmup: gets ready all that a model, or a GPU, can come to run."""

import dataclasses
import itertools
from collections.abc import Iterable

import torch

from ..dispatch import builds, first_use, selection
from ..formats.dtypes import DTYPES, HALF_DTYPES, KERNEL_DTYPES
from ..formats.fp8 import FP8Tensor
from ..formats.quantize import quantize
from ..kernels.base.call import GPU_ACTIVATIONS, Problem
from ..kernels.hopper import sm90_fp8
from ..ops.fp8 import fp8_linear
from ..ops.gemm import gemm
from ..ops.grouped import grouped_gemm
from ..runtime.device import default_device, gpu_of
from ..tuning.models import input_dtypes, layers_of, problems_of
from .linear import NVFP4Linear


def warmup(target: torch.nn.Module | None = None) -> None:
    """Builds, loads and checks all that selection can return, so that no later call compiles.

    With a model, only what its NVFP4 layers can use. Does nothing on a CPU.
    """
    if target is None:
        problems = builds.every_kind(builds.samples_for(GPU_ACTIVATIONS, KERNEL_DTYPES))
        _warm(default_device(), problems)
        _warm_fp8(default_device(), HALF_DTYPES)
        return
    if not isinstance(target, torch.nn.Module):
        raise TypeError(f"target must be a model or None, got {type(target).__name__}")
    problems = list(dict.fromkeys(map(builds.sample_like, problems_of(target))))
    for device in {next(layer.buffers()).device for layer in layers_of(target)}:
        _warm(device, problems)
    weights = [getattr(layer, "weight", None) for layer in layers_of(target)]
    for device in {weight.device for weight in weights if isinstance(weight, FP8Tensor)}:
        _warm_fp8(device, input_dtypes(target))


def _warm_fp8(device: torch.device, dtypes: Iterable[torch.dtype]) -> None:
    if gpu := gpu_of(device):
        dtypes = [dtype for dtype in dtypes if sm90_fp8.kernels(dtype, gpu)]
        builds.prebuild([k.spec(gpu.target) for d in dtypes for k in sm90_fp8.kernels(d, gpu)])
        data = torch.zeros(16, 2048, dtype=torch.uint8, device=device)
        scale = torch.ones(1, 1, dtype=torch.float32, device=device)
        for dtype, config in itertools.product(dtypes, sm90_fp8.CONFIGS):
            fp8_linear(data.to(dtype), data, scale, None, config)


def _warm(device: torch.device, problems: list[Problem]) -> None:
    gpu = gpu_of(device)
    if gpu is None or not problems:
        return
    builds.prebuild(builds.specs_for(gpu, problems))
    # CUDA loads a kernel's code at its first launch.
    ones = torch.ones(problems[0].n, problems[0].k, dtype=torch.float32, device=device)
    weights = quantize(ones, layout="blocked")
    experts, ends = quantize(ones.expand(2, -1, -1)), ones.new_ones(2, dtype=torch.int32)
    weights.to_layout("linear").dequantize()
    for problem in problems:
        x = ones[: problem.m]
        a = quantize(x) if problem.activations == "nvfp4" else x.to(DTYPES[problem.activations])
        for backend, config in selection.candidates(problem, gpu):
            kernels = backend.kernels(config, problem, gpu)
            if (
                kernels
                and all(kernel.is_usable(device) for kernel in kernels)
                and not first_use.fault(backend.name, config.name, problem, device)
            ):
                if problem.groups:
                    stack = experts.to_layout(backend.grouped_layout)
                    grouped_gemm(a, stack, ends, out_dtype=problem.out_dtype, config=config.name)
                else:
                    added = ones.new_ones(problem.m, problem.n) if problem.is_fused else None
                    gemm(
                        a, weights, residual=added, out_dtype=problem.out_dtype, config=config.name
                    )
        if problem.activations == "nvfp4" and not problem.features:
            NVFP4Linear(weights, activations="nvfp4")(x.to(problem.out_dtype))
        if problem.groups and problem.out_dtype in HALF_DTYPES:
            first_use.expert_fault(problem.out_dtype, device)
        # Without a compiler, the backends that stand in for ours need their checks too.
        for m in (1, 64, 256):
            selection.usable(dataclasses.replace(problem, m=m), device, "auto", None)
