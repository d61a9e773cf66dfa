"""The launches of an expert layer: with a sort, without one, or as Hopper likes them."""

from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import replace
from typing import Any

import torch

from ..formats import quantize
from ..formats.codes import BYTES_PER_VALUE
from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Floats, Matrix, floats
from ..runtime.device import Gpu
from ..runtime.kernel import Kernel, Queue, Struct, ints
from ..runtime.placeholders import address_of
from ..runtime.steps import Steps
from . import abi, routing, sm90_grouped, small_batch
from .backend import Backend
from .call import Groups, Problem
from .config import Tiled
from .expert_layer import Layer, row_scales
from .small_batch import SMALL_BATCH

# small_batch's configuration for gate and up, and the rows of a block of down_and_sum.
UnsortedTiles = tuple[small_batch.Config, int]


class CombineArgs(Struct):
    cpp_name = "combine::Args"
    _fields_ = (
        ("rows", c_void_p),
        ("rows_of_pairs", c_void_p),
        ("ids", abi.Ids),
        ("weights", Floats),
        ("out", abi.Output),
        *ints("tokens top_k vectors"),
        ("queue", Queue),
    )


class DownArgs(abi.FusedArgs):
    cpp_name = "down_and_sum::Args"
    _fields_ = (("weights", Floats), *ints("rows"))


COMBINE = Kernel("combine", "combine.cuh", "combine::run", CombineArgs)


def _down_and_sum(dtype: torch.dtype) -> Kernel:
    kind = FLOAT_TYPES[dtype]
    entry = f"down_and_sum::run<{kind.cpp}>"
    return Kernel(f"down_and_sum-{kind.name}", "down_and_sum.cuh", entry, DownArgs)


def kernels(dtype: torch.dtype, unsorted: small_batch.Config) -> list[Kernel]:
    """What a layer with x of this type can need, beside its grouped products."""
    first = small_batch.kernel_for(unsorted, FLOAT_TYPES[dtype].name)
    return [routing.KERNEL, COMBINE, first, _down_and_sum(dtype)]


def _combine(
    steps: Steps, layer: Layer, rows: torch.Tensor, rows_of_pairs: torch.Tensor | None
) -> None:
    """Without `rows_of_pairs`, the rows are in the order of cpp/common/few_pairs.cuh."""
    with steps.aligned_output(layer.out) as out:
        args = CombineArgs(
            rows=address_of(rows),
            rows_of_pairs=address_of(rows_of_pairs),
            ids=abi.ids(layer.ids, layer.sizes[0]) if rows_of_pairs is None else abi.Ids(),
            weights=floats(layer.weights),
            out=abi.output(out[None]),
            tokens=len(out),
            top_k=layer.ids.shape[1],
            vectors=out.shape[1] // 8,
        )
        steps.launch(COMBINE, args)


def _products(steps: Steps, layer: Layer) -> list[torch.Tensor]:
    """Room for the results of both, with a row for each (token, slot) pair."""
    return [steps.scratch((layer.ids.numel(), size), layer.x.dtype) for size in layer.sizes[1:]]


def add_sorted_steps(
    steps: Steps, layer: Layer, backends: Sequence[Backend[Any]], configs: Sequence[Tiled]
) -> None:
    def as_input(values: torch.Tensor) -> Matrix:
        if not layer.quantizes:
            return Matrix(values[None])
        by_row = steps.scratch(values.shape[:1], torch.float32)
        steps.in_torch(lambda out, rows: out.copy_(row_scales(rows)), by_row, values)
        operands = quantize.Operands(values, by_row, None, "linear")
        data, scales, fitted = (steps.scratch(*part) for part in quantize.describe(operands))
        quantize.add_steps(steps, operands, data, scales, fitted)
        return Matrix(data[None], scales[None], "linear", by_row[None])

    inner, rows = _products(steps, layer)
    gathering, in_order, rows_of_pairs = routing.sort(steps, layer.ids, layer.sizes[0], configs)
    backends[0].add_steps(steps, layer.first(as_input(layer.x), inner, gathering), configs[0])
    backends[1].add_steps(steps, layer.second(as_input(inner), rows, in_order), configs[1])
    _combine(steps, layer, rows, rows_of_pairs)


# What an H100 reads in the time that the launches of routing and combine take.
_SORTING_BYTES = 12e6


def unsorted_tiles_if_quicker(layer: Layer, gpu: Gpu, device: torch.device) -> UnsortedTiles | None:
    """Without a sort, an expert is read once for each of its tokens."""
    (experts, inner, hidden), pairs = layer.sizes, layer.ids.numel()
    rows = inner * (1 if layer.gate is None else 2)
    repeats = pairs - routing.expected_groups(pairs, experts)
    if (
        layer.quantizes
        or pairs > 64
        or repeats * (rows + inner) * hidden * BYTES_PER_VALUE > _SORTING_BYTES
    ):
        return None
    each_pair = Problem(1, rows, hidden, pairs, "bf16")
    first = min(SMALL_BATCH.configs.values(), key=lambda c: SMALL_BATCH.cost(c, each_pair, gpu))
    if not all(kernel.is_usable(device) for kernel in kernels(layer.x.dtype, first)):
        return None
    return first, 16 if len(layer.x) * hidden < 32 * 2 * gpu.sm_count else 32


def add_unsorted_steps(steps: Steps, layer: Layer, tiles: UnsortedTiles) -> None:
    """Two launches, each of which looks up its experts in the ids."""
    config, rows = tiles
    groups = Groups(ids=layer.ids)
    inner = steps.scratch((layer.ids.numel(), layer.sizes[1]), layer.x.dtype)
    # Any copy comes first, because nothing may run between the two.
    second = layer.second(Matrix(inner[None]), layer.out, groups).aligned(steps, 8, 1)
    SMALL_BATCH.add_steps(steps, layer.first(Matrix(layer.x[None]), inner, groups), config)
    kernel = _down_and_sum(layer.x.dtype)
    abi.launch(steps, kernel, second, weights=floats(layer.weights), rows=rows)


def add_hopper_steps(
    steps: Steps, layer: Layer, configs: Sequence[sm90_grouped.Config], gpu: Gpu
) -> None:
    """The first product leaves its result arranged for the second."""
    inner, rows = _products(steps, layer)
    # Any copy comes first, because nothing may run between the two.
    x = Matrix(layer.x[None]).aligned(steps, "activations")
    first, second = (
        sm90_grouped.with_readable_weights(steps, call)
        for call in (layer.first(x, inner, Groups()), layer.second(Matrix(inner[None]), rows, None))
    )
    are_few = all(config.sorts(layer.ids.numel()) for config in configs)
    if are_few:
        gathering = in_order = Groups(ids=layer.ids)
        rows_of_pairs = None
    elif sm90_grouped.is_quicker_with_copies(configs[0], first.problem, gpu):
        gathering, in_order, rows_of_pairs = routing.sort(steps, layer.ids, layer.sizes[0], configs)
        x, gathering = routing.scattered(steps, x, rows_of_pairs), replace(gathering, gather=None)
    else:
        x, arranging = routing.arranged(steps, x)
        gathering, in_order, rows_of_pairs = routing.sort(
            steps, layer.ids, layer.sizes[0], configs, arranging
        )
    first, second = replace(first, a=x, groups=gathering), replace(second, groups=in_order)
    sm90_grouped.launch(steps, first, configs[0], arranges_output=True, takes_raw_tokens=are_few)
    sm90_grouped.launch(steps, second, configs[1], loads_weights_early=True)
    _combine(steps, layer, rows, rows_of_pairs)
