"""Which libraries a problem can need, and building them ahead."""

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import replace

import torch

from .. import jit
from ..errors import NoCompilerError
from ..formats import CONVERSION_KERNELS
from ..formats.dtypes import HALF_DTYPES
from ..kernels import BACKENDS
from ..kernels.base.call import Problem
from ..kernels.elementwise import gate_and_quantize
from ..runtime.device import Gpu, gpu_of
from . import known_answers, selection


def samples_for(activations: Iterable[str], out_dtypes: Iterable[torch.dtype]) -> list[Problem]:
    """A small problem of each kind, which every configuration takes."""
    return [Problem(32, 128, 2048, 1, *kind) for kind in itertools.product(activations, out_dtypes)]


def sample_like(problem: Problem) -> Problem:
    """It needs the same kernels, and the same first-use checks."""
    (plain,) = samples_for([problem.activations], [problem.out_dtype])
    return every_kind([plain])[2 if problem.groups else problem.is_fused]


def every_kind(plain: list[Problem]) -> list[Problem]:
    """These, then the same with a residual, and then with groups."""
    fused = [replace(p, features=frozenset(["residual"])) for p in plain]
    return [*plain, *fused, *(p.in_groups(2) for p in plain)]


def specs_for(
    gpu: Gpu, problems: Iterable[Problem], backends: Iterable[str] = tuple(BACKENDS)
) -> list[jit.BuildSpec]:
    """Every library that problems of these kinds can need on `gpu`."""
    kernels = list(CONVERSION_KERNELS)
    for problem in problems:
        if problem.activations == "nvfp4":
            kernels.append(gate_and_quantize.KERNEL)
        if problem.groups and problem.out_dtype in HALF_DTYPES:
            kernels += known_answers.kernels_for_layer(problem.out_dtype)
        for backend, config in selection.candidates(problem, gpu, backends):
            kernels += backend.kernels(config, problem, gpu) + backend.helpers()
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
        kernels += chosen.kernels(chosen.configs[choice.config], problem, gpu) + chosen.helpers()
    prebuild([kernel.spec(gpu.target) for kernel in kernels])


def prebuild(specs: list[jit.BuildSpec]) -> None:
    with contextlib.suppress(NoCompilerError):  # the first call says so, and makes do
        jit.ensure_built(specs)
