"""explain and configs: what would run."""

import torch

from ..formats.codes import BLOCK
from ..formats.dtypes import KERNEL_DTYPES, check_dtype
from ..formats.scale_layout import check_layout
from ..kernels import backend_named
from ..kernels.base.call import GPU_ACTIVATIONS, Problem
from ..runtime.device import Gpu, default_device, gpu_of, named_gpu
from . import selection
from .selection import Choice


def check_activations(activations: object) -> None:
    if activations not in (*GPU_ACTIVATIONS, "16bit"):
        raise ValueError(
            f"activations must be 'nvfp4', 'fp16', 'bf16' or '16bit', got {activations!r}"
        )


def explain(
    m: int,
    n: int,
    k: int,
    *,
    batch: int = 1,
    groups: int = 0,
    activations: str = "nvfp4",
    layout: str = "linear",
    out_dtype: torch.dtype | None = None,
    arch: str | None = None,
    sm_count: int | None = None,
) -> Choice:
    """What gemm would choose, as `.backend` and `.config`. Needs no GPU and builds nothing.

    With `groups`, what grouped_gemm or one product of an expert layer would, for `m` rows in all.
    `arch` is "sm_90", "sm_100" and so on. By default it is the current GPU's, or else the CPU.
    """
    for name, count in (("m", m), ("n", n), ("k", k), ("batch", batch), ("groups", groups)):
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, got {count!r}")
    if k % BLOCK:
        raise ValueError(f"k must be a multiple of 16, got {k}")
    if groups and batch != 1:
        raise ValueError(f"batch must be 1 where there are groups, got {batch}")
    check_activations(activations)
    if activations == "16bit":  # the layers' word
        activations = "fp16" if out_dtype == torch.float16 else "bf16"
    check_layout(layout)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, KERNEL_DTYPES)
    if sm_count is not None and (not isinstance(sm_count, int) or sm_count < 1):
        raise ValueError(f"sm_count must be a positive whole number, got {sm_count!r}")
    gpu = gpu_of(default_device()) if arch is None else named_gpu(arch)
    if gpu and sm_count:
        gpu = Gpu(gpu.arch, sm_count)
    problem = Problem(
        max(m, 1), max(n, 1), k or 64, max(batch, 1), activations, out_dtype or torch.bfloat16
    )
    return next(selection.ranked(problem.in_groups(groups), gpu))


def configs(backend: str) -> list[str]:
    """The names that `config=` accepts for a backend. They may change between releases."""
    return list(backend_named(backend).configs)
