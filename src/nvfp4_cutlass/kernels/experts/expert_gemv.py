"""An expert layer for a few tokens, as two launches with no sort; see cpp/expert_gemv.cuh."""

from ctypes import c_int64, c_void_p

import torch

from ...formats.codes import BYTES_PER_VALUE
from ...formats.dtypes import FLOAT_TYPES
from ...formats.matrix import Floats, Matrix, floats
from ...runtime.kernel import Kernel, Struct, ints
from ...runtime.memory import ceil_div, strides_of
from ...runtime.placeholders import address_of, has_aligned_rows
from ...runtime.steps import Steps
from ..base import abi
from ..base.call import Groups
from ..elementwise import routing
from .layer import Layer

_MOST_PAIRS, _MOST_ROWS = 32, 2**20
_MOST_QUADS, _QUAD_VALUES = 256, 128  # of a block
# What an H100 decodes a second time, out of L2, in the time that sorting would add.
_SORTING_BYTES = 70e6
# Of down, for L2 to fetch as the first product ends.
_PREFETCHED_BYTES = 3e6


class Prefix(Struct):
    cpp_name = "expert_gemv::Prefix"
    _fields_ = (("data", c_void_p), *ints("batch_stride bytes", c_int64))


class Args(abi.FusedArgs):
    cpp_name = "expert_gemv::Args"
    _fields_ = (
        ("weights", Floats),
        ("next_codes", Prefix),
        ("next_scales", Prefix),
    )


def kernel(dtype: torch.dtype) -> Kernel:
    kind = FLOAT_TYPES[dtype]
    entry = f"expert_gemv::run<{kind.cpp}>"
    return Kernel(f"expert_gemv-{kind.name}", "expert_gemv.cuh", entry, Args)


def _can_read(weights: Matrix, slots: int) -> bool:
    rows, scales = weights.data.shape[1], weights.scales
    assert scales is not None
    return (
        weights.layout == "linear"
        and weights.k % 32 == 0
        and slots * ceil_div(weights.k, _QUAD_VALUES) <= _MOST_QUADS
        and has_aligned_rows(weights.data, 16)
        and weights.data.stride(1) >= weights.data.shape[2]
        and has_aligned_rows(scales, 2)
        and rows <= _MOST_ROWS
        and rows * max(weights.data.stride(1), 128 * scales.stride(1)) < 2**32
    )


def takes(layer: Layer) -> bool:
    first = [side.weights for side in (layer.gate, layer.up) if side]
    return (
        not layer.quantizes
        and layer.ids.numel() <= _MOST_PAIRS
        and all(_can_read(each, 1) and each.has_strides_of(first[0]) for each in first)
        and _can_read(layer.down.weights, layer.ids.shape[1])
    )


def is_quicker_than_sorting(layer: Layer) -> bool:
    """An expert is decoded once for each of its tokens."""
    (experts, inner, hidden), pairs = layer.sizes, layer.ids.numel()
    repeats = pairs - routing.expected_groups(pairs, experts)
    matrices = 2 if layer.gate is None else 3
    return repeats * matrices * inner * hidden * BYTES_PER_VALUE <= _SORTING_BYTES


def _prefix(array: torch.Tensor | None, share: float) -> Prefix:
    assert array is not None
    if not array[0].is_contiguous() or not has_aligned_rows(array.flatten(1), 16):
        return Prefix()
    size = int(min(1, share) * array[0].numel()) // 16 * 16
    return Prefix(address_of(array), strides_of(array)[0], size)


def add_steps(steps: Steps, layer: Layer) -> None:
    (_, inner_size, hidden), pairs = layer.sizes, layer.ids.numel()
    groups, down, chosen = Groups(ids=layer.ids), layer.down.weights, kernel(layer.x.dtype)
    x = Matrix(layer.x[None]).aligned(steps, "activations")
    inner = steps.scratch((pairs, inner_size), layer.x.dtype)
    share = _PREFETCHED_BYTES / (pairs * inner_size * hidden * BYTES_PER_VALUE)
    abi.launch(
        steps,
        chosen,
        layer.first(x, inner, groups),
        next_codes=_prefix(down.data, share),
        next_scales=_prefix(down.scales, share),
    )
    second = layer.second(Matrix(inner[None]), layer.out, groups)
    abi.launch(steps, chosen, second, weights=floats(layer.weights))
