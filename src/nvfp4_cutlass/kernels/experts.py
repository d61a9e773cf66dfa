"""An expert layer in the form that kernels take, and the launches that only it needs."""

from ctypes import c_void_p
from dataclasses import dataclass

import torch

from ..formats.codes import BYTES_PER_VALUE
from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Floats, Matrix, floats
from ..runtime.device import Gpu
from ..runtime.kernel import Kernel, Queue, Struct, ints
from ..runtime.placeholders import address_of
from ..runtime.steps import Steps
from . import abi, routing
from .activation import Activation
from .call import Call, Epilogue, Groups, Problem, Projection
from .small_batch import SMALL_BATCH, Config


@dataclass(frozen=True)
class Layer:
    x: torch.Tensor  # [T, H]
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    ids: torch.Tensor  # [T, k]
    weights: torch.Tensor  # [T, k]
    out: torch.Tensor  # [T, H]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, I and H."""
        return *self.up.weights.data.shape[:2], self.up.weights.k  # type: ignore[return-value]

    def first(self, a: Matrix, out: torch.Tensor, groups: Groups | None) -> Call:
        """Gate and up, with the activation."""
        b, gate = (self.up, None) if self.gate is None else (self.gate, self.up)
        epilogue = Epilogue(b.bias, gate=gate, activation=self.activation)
        return Call(a, b.weights, out[None], epilogue, b.host_alpha, groups)

    def second(self, a: Matrix, out: torch.Tensor, groups: Groups | None) -> Call:
        down = self.down
        return Call(a, down.weights, out[None], Epilogue(down.bias), down.host_alpha, groups)


class CombineArgs(Struct):
    cpp_name = "combine::Args"
    _fields_ = (
        ("rows", c_void_p),
        ("rows_of_pairs", c_void_p),
        ("weights", Floats),
        ("out", abi.Output),
        *ints("tokens top_k vectors"),
        ("queue", Queue),
    )


class DownArgs(abi.FusedArgs):
    cpp_name = "down_and_sum::Args"
    _fields_ = (("weights", Floats), *ints("rows warps"))


COMBINE = Kernel("combine", "combine.cuh", "combine::run", CombineArgs)


def down_and_sum_kernel(kind: str) -> Kernel:
    entry = f"down_and_sum::run<{abi.CPP_TYPES[kind]}>"
    return Kernel(f"down_and_sum-{kind}", "down_and_sum.cuh", entry, DownArgs)


def kernels(problem: Problem) -> list[Kernel]:
    """What a layer with such products needs, beside theirs."""
    unsorted = [] if problem.activations == "nvfp4" else [down_and_sum_kernel(problem.activations)]
    return [routing.KERNEL, COMBINE, *unsorted]


def combine(steps: Steps, layer: Layer, rows: torch.Tensor, rows_of_pairs: torch.Tensor) -> None:
    with steps.aligned_output(layer.out) as out:
        args = CombineArgs(
            rows=address_of(rows),
            rows_of_pairs=address_of(rows_of_pairs),
            weights=floats(layer.weights),
            out=abi.output(out[None]),
            tokens=len(out),
            top_k=layer.ids.shape[1],
            vectors=out.shape[1] // 8,
        )
        steps.launch(COMBINE, args)


# Fitted on an H100. Without a sort, an expert is read once for each of its tokens.
_UNSORTED_BYTES_PER_MICROSECOND = 2.6e6
_SORTED_BYTES_PER_MICROSECOND = 2.6e6
_SORTING_MICROSECONDS = 9.0


def is_quicker_unsorted(layer: Layer) -> bool:
    (experts, inner, hidden), pairs = layer.sizes, layer.ids.numel()
    each = (2 if layer.gate is None else 3) * inner * hidden * BYTES_PER_VALUE
    if_sorted = routing.expected_groups(pairs, experts) * each / _SORTED_BYTES_PER_MICROSECOND
    return pairs * each / _UNSORTED_BYTES_PER_MICROSECOND < if_sorted + _SORTING_MICROSECONDS


def unsorted_tiles(layer: Layer, gpu: Gpu) -> tuple[Config, int, int]:
    """small_batch's configuration for gate and up, then the rows and warps for down."""
    (_, inner, hidden), pairs = layer.sizes, layer.ids.numel()
    each_pair = Problem(1, inner * (1 if layer.gate is None else 2), hidden, pairs, "bf16")
    first = min(SMALL_BATCH.configs.values(), key=lambda c: SMALL_BATCH.cost(c, each_pair, gpu))
    return first, 16 if len(layer.x) * hidden < 32 * 2 * gpu.sm_count else 32, 16


def add_unsorted_steps(steps: Steps, layer: Layer, gpu: Gpu) -> None:
    """Two launches, each of which looks up its experts in the ids."""
    config, rows, warps = unsorted_tiles(layer, gpu)
    groups = Groups(ids=layer.ids)
    inner = steps.scratch((layer.ids.numel(), layer.sizes[1]), layer.x.dtype)
    # Any copy comes first, because nothing may run between the two.
    second = layer.second(Matrix(inner[None]), layer.out, groups).aligned(steps, 8, 1)
    SMALL_BATCH.add_steps(steps, layer.first(Matrix(layer.x[None]), inner, groups), config)
    kernel = down_and_sum_kernel(FLOAT_TYPES[layer.x.dtype].name)
    abi.launch(steps, kernel, second, weights=floats(layer.weights), rows=rows, warps=warps)
