"""Turns a problem, and what the caller asked for, into a backend and a configuration."""

import functools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import PerformanceWarning
from ..kernels import BACKENDS, backend_named
from ..kernels.base.backend import Backend
from ..kernels.base.call import Problem
from ..kernels.base.config import Config
from ..kernels.fallback.reference import REFERENCE
from ..runtime.device import Gpu, gpu_of
from . import first_use, tables


@dataclass(frozen=True)
class Choice:
    """`note` says why a faster backend was passed over, if one was."""

    backend: str
    config: str
    note: str | None = None


def candidates(
    problem: Problem, gpu: Gpu, backends: Iterable[str] = tuple(BACKENDS)
) -> Iterator[tuple[Backend[Any], Config]]:
    """Everything that can serve a problem, in no particular order."""
    for backend in map(BACKENDS.__getitem__, backends):
        if backend.refusal(problem, gpu) is None:
            yield from ((backend, config) for config in backend.configs_for(problem, gpu))


def preferred_backends(problem: Problem, gpu: Gpu | None) -> list[Backend[Any]]:
    """Best first. Some may refuse the problem."""
    if gpu is None:
        return [REFERENCE]
    ranks = {
        backend: rank
        for backend in BACKENDS.values()
        if backend.runs_on(gpu)
        and problem.features.issubset(backend.features)
        and (rank := backend.rank(problem, gpu))
    }
    return sorted(ranks, key=ranks.__getitem__)


def ranked_configs(backend: Backend[Any], problem: Problem, gpu: Gpu | None) -> list[Config]:
    configs = backend.configs_for(problem, gpu)
    if gpu is None:
        return configs
    return sorted(configs, key=lambda config: backend.cost(config, problem, gpu))


# Ranking hundreds of configurations is most of a new plan's cost, and layers share problems.
@functools.lru_cache(maxsize=1024)
def _best_config(backend: Backend[Any], problem: Problem, gpu: Gpu | None) -> Config:
    return ranked_configs(backend, problem, gpu)[0]


def ranked(problem: Problem, gpu: Gpu | None) -> Iterator[Choice]:
    """Every automatic choice, best first. Builds nothing."""
    if gpu and (tuned := tables.lookup(problem, gpu)):
        yield Choice(*tuned)
    note = None
    for backend in preferred_backends(problem, gpu):
        if refusal := backend.refusal(problem, gpu):
            note = note or f"{backend.name} {refusal}"
            continue
        yield Choice(backend.name, _best_config(backend, problem, gpu).name, note)
        for config in ranked_configs(backend, problem, gpu)[1:]:
            yield Choice(backend.name, config.name, note)


def requested(problem: Problem, gpu: Gpu | None, backend: str, config: str | None) -> Choice:
    """The caller's own choice, completed and checked; or the first automatic one."""
    backend = requested_backend(backend, config)
    if backend == "auto":
        return next(ranked(problem, gpu))
    if refusal := BACKENDS[backend].refusal(problem, gpu):
        raise ValueError(f"backend {backend!r} {refusal}")
    if config is None:
        return Choice(backend, _best_config(BACKENDS[backend], problem, gpu).name)
    named = BACKENDS[backend]
    current = named.in_place_of(named.configs[config], problem).name
    fitting = [candidate.name for candidate in named.configs_for(problem, gpu)]
    if current not in fitting:
        raise ValueError(
            f"config {config!r} does not take {problem} on this GPU; those that do are "
            + ", ".join(fitting)
        )
    return Choice(backend, current)


def usable(problem: Problem, device: torch.device, backend: str, config: str | None) -> Choice:
    """What will run: the first choice that can be built and passes its first-use check."""
    gpu = gpu_of(device)
    if requested_backend(backend, config) != "auto":
        choice = requested(problem, gpu, backend, config)
        if fault := first_use.fault(choice.backend, choice.config, problem, device):
            raise RuntimeError(fault)
        return choice
    faults = []
    for choice in ranked(problem, gpu):
        if not can_be_built(choice, problem, device):
            continue
        if fault := first_use.fault(choice.backend, choice.config, problem, device):
            faults.append(fault)
            continue
        if faults:
            others = f" So did {len(faults) - 1} more." * (len(faults) > 1)
            message = f"{faults[0]}{others} Using {choice.backend} {choice.config}."
            warnings.warn(message, PerformanceWarning, stacklevel=2)
        if choice.note and device.type == "cuda":
            message = f"using the slower backend {choice.backend}, because {choice.note}"
            warnings.warn(message, PerformanceWarning, stacklevel=2)
        return choice
    raise ValueError(f"no backend takes {problem}: reference {REFERENCE.refusal(problem, gpu)}")


def can_be_built(choice: Choice, problem: Problem, device: torch.device) -> bool:
    gpu, backend = gpu_of(device), BACKENDS[choice.backend]
    kernels = backend.kernels(backend.configs[choice.config], problem, gpu) if gpu else []
    return all(kernel.is_usable(device) for kernel in kernels)


def requested_backend(backend: str, config: str | None) -> str:
    """Checks both names. A configuration on its own implies its backend."""
    allowed = BACKENDS.values() if backend == "auto" else [backend_named(backend)]
    if config is None:
        return backend
    for candidate in allowed:
        if isinstance(config, str) and config in candidate.configs:
            return candidate.name
    if backend == "auto":
        raise ValueError(f"config must be a name from configs(backend), got {config!r}")
    names = ", ".join(BACKENDS[backend].configs)
    raise ValueError(f"config for backend {backend!r} must be one of {names}; got {config!r}")
