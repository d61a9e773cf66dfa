"""Turns a problem, and what the caller asked for, into a backend and a configuration."""

from dataclasses import dataclass

from ..gpu import Gpu
from ..kernels import BACKENDS, backend_named
from ..kernels.call import Problem
from . import rules


@dataclass(frozen=True)
class Choice:
    """`note` says why a faster backend was passed over, if one was."""

    backend: str
    config: str
    note: str | None = None


def choose(
    problem: Problem, gpu: Gpu | None, backend: str = "auto", config: str | None = None
) -> Choice:
    backend = requested_backend(backend, config)
    if backend != "auto":
        if refusal := BACKENDS[backend].refusal(problem, gpu):
            raise ValueError(f"backend {backend!r} {refusal}")
        return Choice(backend, config or rules.best_config(backend, problem, gpu).name)
    note = None
    for name in rules.preferred_backends(problem, gpu):
        refusal = BACKENDS[name].refusal(problem, gpu)
        if refusal is None:
            return Choice(name, rules.best_config(name, problem, gpu).name, note)
        note = note or f"{name} {refusal}"
    raise AssertionError("the reference backend refuses nothing")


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
