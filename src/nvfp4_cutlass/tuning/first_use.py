"""Makes a configuration solve a known problem before it serves a user, on any architecture that
the test suite has not run on. The verdict is kept in the kernel cache.
"""

import contextlib
import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path

import torch

from ..errors import BuildError
from ..formats.matrix import Matrix
from ..formats.scale_layout import to_blocked
from ..gpu import Gpu, gpu_of
from ..jit import cache
from ..kernels import BACKENDS
from ..kernels.backend import Backend
from ..kernels.call import ACTIVATION_DTYPES, Call, Problem
from ..kernels.config import Config
from ..kernels.reference import REFERENCE

# Add an architecture once `make report` has passed on it.
TESTED_ARCHS = {90}
_FORMAT_VERSION = 1
# More steps than any kernel has stages, also when split four ways, with a ragged last one.
_K = 4 * 12 * 256 + 96

_verdicts: dict[tuple[object, ...], str | None] = {}


def fault(backend: str, config: str, problem: Problem, device: torch.device) -> str | None:
    """What is wrong with this configuration on this GPU, or None."""
    gpu = gpu_of(device)
    if gpu is None or gpu.arch in TESTED_ARCHS or backend == REFERENCE.name:
        return None
    key = (backend, config, problem.activations, problem.out_dtype, gpu)
    if key not in _verdicts:
        chosen = BACKENDS[backend]
        _verdicts[key] = _stored_or_new(chosen, chosen.configs[config], problem, gpu, device)
    return _verdicts[key]


def _folder() -> Path:
    return cache.root() / "verdicts"


def _stored_or_new(
    backend: Backend, config: Config, problem: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    builds = [kernel.spec(gpu.target).key() for kernel in backend.kernels(config, problem, gpu)]
    identity = (config, problem.activations, problem.out_dtype, gpu, builds, torch.__version__)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    path = _folder() / f"{backend.name}-{config.name}-{digest}.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _FORMAT_VERSION or not isinstance(stored["failure"], str | None):
            raise ValueError
        failure = stored["failure"]
    except (OSError, ValueError, KeyError, TypeError):
        failure = _check(backend, config, problem, gpu, device)
        with contextlib.suppress(OSError):  # then the next process checks again
            cache.write_text(path, json.dumps({"version": _FORMAT_VERSION, "failure": failure}))
    if failure is None:
        return None
    return (
        f"{backend.name} {config.name} failed its first-use check on {gpu.name}: {failure}. "
        f"Please report this. To check again, delete {path}."
    )


def _check(
    backend: Backend, config: Config, like: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{backend.name} {config.name} must pass a check before its first use on this GPU, "
            "which cannot run during CUDA graph capture. Call nvfp4_cutlass.warmup() first."
        )
    tokens, rows = config.tokens or 64, config.rows or 128
    # Several tiles and clusters each way, and ragged edges.
    m = tokens * config.cluster[config.swapped] + tokens // 2 + 3
    n = rows * config.cluster[not config.swapped] + 48
    problem = replace(like, m=m, n=max(n, 176), k=_K, batch=2)
    if backend.refusal(problem, gpu):
        problem = replace(problem, k=_K + 32)
    expected = _known_answer(problem)
    for blocked in (False, True):
        call = _known_problem(problem, blocked, device)
        try:
            backend.run(call, config)
        except (BuildError, torch.OutOfMemoryError):
            raise  # says nothing about the kernel
        except Exception as error:  # Triton and cuBLAS have many ways to refuse
            return f"{type(error).__name__}: {str(error).strip()[:300]}"
        if wrong := int((call.out.cpu() != expected).sum()):
            return f"{wrong} of {expected.numel()} elements were wrong"
    return None


@functools.lru_cache(maxsize=4)  # configurations with one tile share a problem
def _known_answer(problem: Problem) -> torch.Tensor:
    call = _known_problem(problem, blocked=False, device=torch.device("cpu"))
    REFERENCE.run(call, REFERENCE.configs["torch"])
    return call.out


def _known_problem(problem: Problem, blocked: bool, device: torch.device) -> Call:
    """Every step of it is exact in float32, so any right kernel gives the same bits."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, (problem.batch, *shape), generator=generator, device="cpu")

    def packed(rows: int) -> Matrix:
        data = integers(0, 256, rows, problem.k // 2).to(torch.uint8)
        scales = (integers(7, 9, rows, problem.k // 16) * 8).to(torch.uint8)  # 1 or 2
        scales = to_blocked(scales) if blocked else scales
        global_scale = (integers(1, 3, rows) / 4).float()
        return Matrix(data.to(device), scales.to(device), global_scale.to(device))

    if problem.activations == "nvfp4":
        a = packed(problem.m)
    else:
        dtype = ACTIVATION_DTYPES[problem.activations]
        a = Matrix(integers(-8, 9, problem.m, problem.k).to(device, dtype))
    shape = (problem.batch, problem.m, problem.n)
    out = torch.full(shape, torch.nan, dtype=problem.out_dtype, device=device)
    bias = integers(-99, 100, problem.n).to(device, torch.float32)
    alpha = torch.full((1, 1), -0.5, dtype=torch.float32, device=device)
    return Call(a, packed(problem.n), out, bias, alpha, 2.0)
