"""Makes a configuration solve a known problem before it serves a user, on any architecture that
the test suite has not run on. The verdict is kept in the kernel cache.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..errors import BuildError
from ..formats.codes import BLOCK
from ..formats.dtypes import DTYPES
from ..formats.matrix import Matrix
from ..formats.scale_layout import LAYOUTS, to_blocked
from ..jit import cache
from ..kernels import BACKENDS, reference
from ..kernels.backend import Backend
from ..kernels.call import Call, Epilogue, Problem
from ..kernels.config import Config
from ..runtime.device import Gpu, gpu_of

# Add an architecture once `make report` has passed on it.
TESTED_ARCHS = {90}
_FORMAT_VERSION = 1
# More steps than any kernel has stages, also when split four ways, with a ragged last one.
_K = 4 * 12 * 256 + 96

_verdicts: dict[tuple[object, ...], str | None] = {}


def fault(backend: str, config: str, problem: Problem, device: torch.device) -> str | None:
    """What is wrong with this configuration on this GPU, or None."""
    gpu = gpu_of(device)
    if gpu is None or gpu.arch in TESTED_ARCHS or backend == reference.REFERENCE.name:
        return None
    key = (backend, config, problem.activations, problem.out_dtype, gpu)
    if key not in _verdicts:
        chosen = BACKENDS[backend]
        _verdicts[key] = _stored_or_new(chosen, chosen.configs[config], problem, gpu, device)
    return _verdicts[key]


def _folder() -> Path:
    return cache.root() / "verdicts"


@functools.cache
def _driver_version() -> str:
    """The CUDA version that the driver serves, and where Linux tells it, the exact release."""
    version, release = ctypes.c_int(), ""
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    with contextlib.suppress(OSError):
        release = Path("/proc/driver/nvidia/version").read_text()
    return f"{version.value} {release}"


def _path_for(
    backend: Backend[Any], config: Config, problem: Problem, gpu: Gpu, device: torch.device
) -> Path:
    """Its name covers all that a verdict depends on."""
    kernels = backend.kernels(config, problem, gpu) + backend.helpers()
    # A library's folders name its sources and its compiler.
    libraries = [
        cache.find(kernel.spec(gpu.target)) for kernel in kernels if kernel.is_usable(device)
    ]
    identity = (
        (config, problem.activations, problem.out_dtype, gpu),
        [library.parts[-3:] for library in libraries if library],
        (__version__, torch.__version__, torch.version.cuda, _driver_version(), backend.versions()),
    )
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    return _folder() / f"{backend.name}-{config.name}-{digest}.json"


def _stored_or_new(
    backend: Backend[Any], config: Config, problem: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    path = _path_for(backend, config, problem, gpu, device)
    failed = f"{backend.name} {config.name} failed its first-use check on {gpu.name}"
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _FORMAT_VERSION or not isinstance(stored["failure"], str | None):
            raise ValueError
        failure = stored["failure"]
    except (OSError, ValueError, KeyError, TypeError):
        _refuse_during_capture(backend, config, device)
        try:
            failure = _check(backend, config, problem, gpu, device)
        except (BuildError, torch.OutOfMemoryError):
            raise  # says nothing about the kernel
        except Exception as error:  # Triton and cuBLAS have many ways to refuse
            # The cause may pass, so the next process checks again.
            return f"{failed}: {type(error).__name__}: {str(error).strip()[:300]}."
        with contextlib.suppress(OSError):  # likewise
            cache.write_text(path, json.dumps({"version": _FORMAT_VERSION, "failure": failure}))
    return failure and f"{failed}: {failure}. Please report this. To check again, delete {path}."


def _refuse_during_capture(backend: Backend[Any], config: Config, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{backend.name} {config.name} must pass a check before its first use on this GPU, "
            "which cannot run during CUDA graph capture. Call nvfp4_cutlass.warmup() first."
        )


def _check(
    backend: Backend[Any], config: Config, like: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    """What is wrong with the result, or None."""
    tokens, rows = config.reach
    # Several tiles and clusters each way, and ragged edges.
    m, n = tokens + tokens // 2 + 3, rows + 48
    problem = replace(like, m=m, n=max(n, 176), k=_K, batch=2)
    if backend.refusal(problem, gpu):
        problem = replace(problem, k=_K + 32)
    expected = _known_answer(problem)
    for layout in LAYOUTS:
        call = _known_problem(problem, layout, device)
        backend.bind(call, config)(call)
        if wrong := int((call.out.cpu() != expected).sum()):
            return f"{wrong} of {expected.numel()} elements were wrong"
    return None


@functools.lru_cache(maxsize=4)  # configurations with one tile share a problem
def _known_answer(problem: Problem) -> torch.Tensor:
    call = _known_problem(problem, "linear", torch.device("cpu"))
    reference.compute(call)
    return call.out


def _known_problem(problem: Problem, layout: str, device: torch.device) -> Call:
    """Every step of it is exact in float32, so any right kernel gives the same bits."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, (problem.batch, *shape), generator=generator, device="cpu")

    def packed(rows: int) -> Matrix:
        data = integers(0, 256, rows, problem.k // 2).to(torch.uint8)
        scales = (integers(7, 9, rows, problem.k // BLOCK) * 8).to(torch.uint8)  # 1 or 2
        scales = to_blocked(scales) if layout == "blocked" else scales
        global_scale = (integers(1, 3, rows) / 4).float()
        return Matrix(data.to(device), scales.to(device), layout, global_scale.to(device))

    if problem.activations == "nvfp4":
        a = packed(problem.m)
    else:
        dtype = DTYPES[problem.activations]
        a = Matrix(integers(-8, 9, problem.m, problem.k).to(device, dtype))
    shape = (problem.batch, problem.m, problem.n)
    out = torch.full(shape, torch.nan, dtype=problem.out_dtype, device=device)
    bias = integers(-99, 100, problem.n).to(device, torch.float32)
    alpha = torch.full((1, 1), -0.5, dtype=torch.float32, device=device)
    return Call(a, packed(problem.n), out, Epilogue(bias, alpha), 2.0)


def expert_fault(problem: Problem, device: torch.device) -> str | None:
    return None
