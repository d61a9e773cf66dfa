"""What a backend must say about itself."""

import abc
from collections.abc import Iterable
from dataclasses import dataclass

from ..gpu import OLDEST_ARCH, Gpu, Kernel
from . import abi
from .call import GPU_ACTIVATIONS, Call, Problem


@dataclass(frozen=True)
class Config:
    """A block computes `rows` weight rows x `tokens` tokens, with K divided `k_split` ways."""

    name: str
    rows: int = 0
    tokens: int = 0
    k_split: int = 1


class Backend(abc.ABC):
    name: str

    def __init__(self, configs: Iterable[Config]) -> None:
        self.configs = {config.name: config for config in configs}

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        """Why this backend cannot serve `problem`, worded to follow its name; None if it can."""
        if gpu is None:
            return f"needs tensors on an NVIDIA GPU of sm_{OLDEST_ARCH} or later"
        if problem.activations not in GPU_ACTIVATIONS:
            return f"takes nvfp4, fp16 or bf16 activations, not {problem.activations}"
        return None

    def configs_for(self, activations: str, gpu: Gpu) -> list[Config]:
        """The configurations that selection may return."""
        return list(self.configs.values())

    def kernels(self, config: Config, activations: str, gpu: Gpu) -> list[Kernel]:
        """What has to be compiled before run()."""
        return []

    @abc.abstractmethod
    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        """Fills call.out. Returns a quicker way to do the same on other tensors, if it has one."""


class SingleKernelBackend(Backend):
    """A backend that is one launch of one of our kernels, on either scale layout."""

    code_alignment = 8
    scale_alignment = 1

    @abc.abstractmethod
    def kernel(self, config: Config, activations: str) -> Kernel: ...

    def kernels(self, config: Config, activations: str, gpu: Gpu) -> list[Kernel]:
        return [self.kernel(config, activations)]

    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        readable = call.aligned(self.code_alignment, self.scale_alignment)
        relaunch = abi.bind(self.kernel(config, call.problem.activations), readable, config.k_split)
        addresses = readable.addresses()
        relaunch(addresses, call.host_alpha)
        return relaunch if addresses == call.addresses() else None
