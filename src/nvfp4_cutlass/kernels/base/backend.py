"""What a kernel family must say about itself."""

import abc
import enum
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from typing import Generic, TypeVar

import torch

from ...formats.codes import BLOCK
from ...runtime.device import OLDEST_ARCH, Gpu
from ...runtime.kernel import Kernel
from ...runtime.placeholders import NUMBER
from ...runtime.steps import Steps, plan_for
from ..activation import Activation
from .call import Call, Problem
from .config import Config

C = TypeVar("C", bound=Config)


class Rank(enum.IntEnum):
    """The order in which selection tries backends."""

    FIRST = enum.auto()
    SECOND = enum.auto()
    THIRD = enum.auto()
    FOURTH = enum.auto()
    # These stand in when there is no nvcc.
    LIBRARY = enum.auto()
    PORTABLE = enum.auto()
    LAST = enum.auto()


class Backend(abc.ABC, Generic[C]):
    """A backend lists what it can do, and refuses the rest."""

    archs: Container[int] | None = range(OLDEST_ARCH, 1000)  # None: any device at all
    hardware = f"an NVIDIA GPU of sm_{OLDEST_ARCH} or later"
    activations: tuple[str, ...] = ()
    features: tuple[str, ...] = ()  # the optional parts of a Call that it computes
    k_multiple = BLOCK
    n_multiple = 1
    grouped_layout = "linear"  # of the weights' scales, where it takes groups

    def __init__(self, name: str, configs: Iterable[C]) -> None:
        self.name = name
        self.configs = {config.name: config for config in configs}

    def runs_on(self, gpu: Gpu | None) -> bool:
        return self.archs is None or (gpu is not None and gpu.arch in self.archs)

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        """Why this backend cannot serve `problem`, worded to follow its name; None if it can."""
        if not self.runs_on(gpu):
            return f"needs tensors on {self.hardware}"
        if problem.activations not in self.activations:
            return f"takes {' or '.join(self.activations)} activations, not {problem.activations}"
        if unknown := problem.features.difference(self.features):
            return f"takes no {min(unknown)}"
        for name, size, unit in (
            ("K", problem.k, self.k_multiple),
            ("N", problem.n, self.n_multiple),
        ):
            if size % unit:
                return f"needs {name} to be a multiple of {unit}, got {size}"
        return None

    @abc.abstractmethod
    def rank(self, problem: Problem, gpu: Gpu) -> Rank | None:
        """On a GPU that it runs on. None where it should serve only if it is named or tuned."""

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[C]:
        """The configurations that can serve a problem that this backend does not refuse."""
        return list(self.configs.values())

    def in_place_of(self, config: C, problem: Problem) -> C:
        """What runs under this one's name. A release may retire a kernel, but not a name."""
        return config

    def cost(self, config: C, problem: Problem, gpu: Gpu) -> float:
        """Orders this backend's configurations, the best first. It names no shape."""
        return 0

    def worth_timing(self, ranked: list[C], problem: Problem, gpu: Gpu) -> list[C]:
        """Less those that are hopeless and would be slow to time."""
        tokens = problem.m / max(1, problem.groups)
        return [c for c in ranked if c.reach[0] >= 64 or tokens <= 8 * c.reach[0]]

    def kernels(self, config: C, problem: Problem, gpu: Gpu) -> list[Kernel]:
        """Those that its steps cannot do without, the main one first."""
        return []

    def helpers(self) -> list[Kernel]:
        """Those that its steps use if they can be built."""
        return []

    def versions(self) -> list[str]:
        """Of what else its results depend on, beside its kernels, torch and the driver."""
        return []

    def rounding_config(self, call: Call, chosen: C, gpu: Gpu) -> C | None:
        """One that takes unrounded activations, if that beats quantizing them for `chosen`."""
        return None

    @abc.abstractmethod
    def add_steps(self, steps: Steps, call: Call, config: C) -> None:
        """Adds the steps that fill call.out. The call holds placeholders."""

    def add_products(
        self, steps: Steps, call: Call, config: C
    ) -> tuple[torch.Tensor, Activation | None]:
        """As add_steps, for one batch in float32, where the next step can apply an activation.

        Gives the result, or the products [1 or 2, M, N] with the activation that they still need.
        """
        self.add_steps(steps, call, config)
        return call.out, None

    def bind(self, like: Call, config: C) -> Callable[[Call], object]:
        """A function that computes calls on real tensors with the geometry of `like`."""

        def add_steps(steps: Steps, call: Call) -> None:
            self.add_steps(steps, replace(call, host_alpha=NUMBER), config)

        run = plan_for(like, like.out.device, add_steps)
        return lambda real: run(real, real.host_alpha)
