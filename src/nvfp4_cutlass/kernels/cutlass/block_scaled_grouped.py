"""Groups on Blackwell's FP4 tensor cores; see cpp/adapter/grouped.cuh."""

import math
from dataclasses import replace

import torch

from ...formats import scale_layout
from ...formats.matrix import Matrix
from ...runtime.device import Gpu
from ...runtime.kernel import Kernel
from ...runtime.memory import ceil_div
from ...runtime.steps import Steps
from ..activation import Activation
from ..base import abi
from ..base.backend import Backend
from ..base.call import Call, Problem
from ..elementwise import finish_fusion, routing
from . import wrapper
from .block_scaled import BlockScaled, with_blocked_scales
from .wrapper import Config


def _readable(steps: Steps, weights: Matrix) -> Matrix:
    weights = weights.aligned(steps, "weights", code_bytes=16, scale_bytes=1)
    if weights.layout == "blocked" and weights.k % 64 == 0:
        return weights.aligned(steps, "weights", code_bytes=16, scale_bytes=16)
    steps.warn(
        "every group's scales are rearranged on every call, because "
        + (
            "K is no multiple of 64"
            if weights.k % 64
            else "this GPU reads blocked ones. Pass weights.to_layout('blocked') to avoid that."
        )
    )
    return with_blocked_scales(steps, weights)


class BlockScaledGrouped(Backend[Config]):
    """Multiplies groups of NVFP4 by NVFP4 with CUTLASS. The C++ header has the backend's name."""

    activations = ("nvfp4",)
    features = ("bias", "alpha", "gate", "activation", "groups")
    required_features = ("groups",)
    scale_layout = "blocked"

    def __init__(self, plain: BlockScaled, names: str) -> None:
        super().__init__(f"{plain.name}_grouped", filter(None, map(plain.parse, names.split())))
        self.archs, self.hardware, self._plain = plain.archs, plain.hardware, plain
        self.k_multiple, self.n_multiple = plain.k_multiple, plain.n_multiple

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if refusal := super().refusal(problem, gpu):
            return refusal
        return self._plain.refusal(replace(problem, m=1, features=frozenset(), groups=0), gpu)

    def config_named(self, name: str) -> Config | None:
        return self._plain.parse(name) if name.endswith("_grouped") else None

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Returns the cost of one plain product with as many tiles."""
        tiles = math.ceil(routing.expected_tiles(problem, config.tokens))
        rows = ceil_div(problem.weight_rows, config.rows) * config.rows
        return self._plain.cost(
            config, Problem(config.tokens, rows, problem.k, tiles, "nvfp4"), gpu
        )

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        dtype = torch.float32 if problem.is_fused else problem.out_dtype
        return [wrapper.kernel(self.name, config, dtype), routing.KERNEL, scale_layout.KERNEL]

    def helpers(self) -> list[Kernel]:
        return [finish_fusion.KERNEL]

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        if call.problem.is_fused:
            products, _ = self.add_unactivated_steps(steps, call, config)
            finish_fusion.add_finish(steps, products, call.of_group(0))
        else:
            self._multiply(steps, call, config)

    def add_unactivated_steps(
        self, steps: Steps, call: Call, config: Config
    ) -> tuple[torch.Tensor, Activation | None]:
        epilogue = call.epilogue
        products = steps.scratch((1 + bool(epilogue.gate), *call.out.shape[1:]), torch.float32)
        if call.groups and call.groups.ends is not None:  # routing zeroes only the first's tail
            steps.in_torch(torch.Tensor.zero_, products)
        unfinished = replace(call, out=products, epilogue=replace(epilogue, activation=None))
        self._multiply(steps, unfinished, config)
        return products, epilogue.activation

    def _multiply(self, steps: Steps, call: Call, config: Config) -> None:
        """Adds the launch, which applies no activation. Gate and up each fill a batch of `out`."""
        epilogue, kernel = call.epilogue, wrapper.kernel(self.name, config, call.out.dtype)
        if gate := epilogue.gate:
            epilogue = replace(epilogue, gate=replace(gate, weights=_readable(steps, gate.weights)))
        a = call.a.aligned(steps, "activations", code_bytes=16)
        readable = replace(call, a=a, b=_readable(steps, call.b), epilogue=epilogue)
        with steps.aligned_output(call.out) as out:
            listed = routing.with_table(steps, replace(readable, out=out), config.listed_tokens)
            abi.launch(steps, kernel, listed, may_want_workspace=True)
