"""What a backend must say about itself."""

import abc
from collections.abc import Iterable

from ..gpu import OLDEST_ARCH, Gpu, Kernel
from . import abi
from .call import GPU_ACTIVATIONS, Call, Problem
from .config import Config


class Backend(abc.ABC):
    def __init__(self, name: str, configs: Iterable[Config]) -> None:
        self.name = name
        self.configs = {config.name: config for config in configs}

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        """Why this backend cannot serve `problem`, worded to follow its name; None if it can."""
        if gpu is None:
            return f"needs tensors on an NVIDIA GPU of sm_{OLDEST_ARCH} or later"
        if problem.activations not in GPU_ACTIVATIONS:
            return f"takes nvfp4, fp16 or bf16 activations, not {problem.activations}"
        return None

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        """The configurations that can serve a problem that this backend does not refuse."""
        return list(self.configs.values())

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        """What has to be compiled before run()."""
        return []

    @abc.abstractmethod
    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        """Fills call.out. Returns a quicker way to do the same on other tensors, if it has one."""


class SingleKernelBackend(Backend):
    """A backend that is one call into one of our libraries, on either scale layout."""

    code_alignment = 8
    scale_alignment = 1
    bind = staticmethod(abi.bind)

    @abc.abstractmethod
    def kernel(self, config: Config, activations: str) -> Kernel: ...

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [self.kernel(config, problem.activations)]

    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        readable = call.aligned(self.code_alignment, self.scale_alignment)
        launch = self.kernel(config, call.problem.activations).on(call.out.device)
        relaunch = self.bind(launch, readable, config)
        addresses = readable.addresses()
        relaunch(addresses, call.host_alpha)
        return relaunch if addresses == call.addresses() else None
