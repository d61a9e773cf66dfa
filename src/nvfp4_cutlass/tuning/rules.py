"""Which backend and configuration serve a problem, by rule."""

from ..gpu import Gpu
from ..kernels import BACKENDS
from ..kernels.backend import Config
from ..kernels.call import Problem


def preferred_backends(problem: Problem, gpu: Gpu | None) -> list[str]:
    """Best first. Some may refuse the problem."""
    if problem.m == 1:
        return ["gemv", "reference"]
    if problem.m <= 8:
        return ["small_batch", "reference"]
    return ["sm90", "small_batch", "reference"]


def best_config(backend: str, problem: Problem, gpu: Gpu | None) -> Config:
    return next(iter(BACKENDS[backend].configs.values()))
