"""The gate, activation and residual alone; see cpp/elementwise/finish.cuh."""

import abc
from collections.abc import Callable
from dataclasses import replace

import torch

from ...runtime.device import Gpu
from ...runtime.kernel import Kernel
from ...runtime.placeholders import address_of
from ...runtime.steps import Steps
from ..activation import Activation
from ..base import abi
from ..base.backend import Backend, C
from ..base.call import FUSED_FEATURES, Call, Problem
from . import finish_sums

KERNEL = Kernel("finish_fusion", "elementwise/finish.cuh", "finish::run", abi.FusedArgs)


def add_separately(steps: Steps, call: Call, multiply: Callable[[Call], None]) -> None:
    """Adds plain float32 products through `multiply`, and then the rest of the epilogue."""
    # Each piece reads all the weights again, so pieces are as large as the scratch allows.
    for part in call.by_outputs(finish_sums.SCRATCH_BYTES // 4):
        add_finish(steps, _products(steps, part, multiply), part)


def _products(steps: Steps, call: Call, multiply: Callable[[Call], None]) -> torch.Tensor:
    products = steps.scratch((1 + bool(call.epilogue.gate), *call.out.shape), torch.float32)
    for plain in call.plain_products(products):
        multiply(plain)
    return products


def add_finish(steps: Steps, products: torch.Tensor, call: Call) -> None:
    if KERNEL.is_usable(steps.device):
        abi.launch(steps, KERNEL, call, workspace=address_of(products))
    else:
        steps.in_torch(finish_in_pytorch, products, call)


def finish_in_pytorch(products: torch.Tensor, call: Call) -> None:
    activation, residual = call.epilogue.activation, call.epilogue.residual
    values = products[0] if activation is None else activation(*products)
    call.out.copy_(values if residual is None else values + residual)


class Unfused(Backend[C]):
    """A backend whose kernels end at the bias, and leave the rest to a separate launch."""

    features = ("bias", "alpha", *FUSED_FEATURES)

    def plain_kernels(self, config: C, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return []

    @abc.abstractmethod
    def add_plain_steps(self, steps: Steps, call: Call, config: C) -> None: ...

    def kernels(self, config: C, problem: Problem, gpu: Gpu) -> list[Kernel]:
        if problem.is_fused:
            problem = replace(problem, out_dtype=torch.float32)
        return self.plain_kernels(config, problem, gpu)

    def helpers(self) -> list[Kernel]:
        return [finish_sums.KERNEL, KERNEL]

    def add_steps(self, steps: Steps, call: Call, config: C) -> None:
        if call.problem.is_fused:
            add_separately(steps, call, lambda plain: self.add_plain_steps(steps, plain, config))
        else:
            self.add_plain_steps(steps, call, config)

    def add_unactivated_steps(
        self, steps: Steps, call: Call, config: C
    ) -> tuple[torch.Tensor, Activation | None]:
        products = _products(steps, call, lambda plain: self.add_plain_steps(steps, plain, config))
        return products[:, 0], call.epilogue.activation
