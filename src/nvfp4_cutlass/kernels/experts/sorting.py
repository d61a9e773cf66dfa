"""The launches of an expert layer with a sort: for any backend, or as Hopper likes them."""

from collections.abc import Sequence
from ctypes import c_void_p
from dataclasses import replace
from typing import Any

import torch

from ...formats.matrix import Floats, Matrix, floats
from ...runtime.device import Gpu
from ...runtime.kernel import Kernel, Queue, Struct, ints
from ...runtime.placeholders import address_of
from ...runtime.steps import Steps
from ..base import abi
from ..base.backend import Backend
from ..base.call import Groups
from ..base.config import Tiled
from ..elementwise import gate_and_quantize, routing
from ..hopper import sm90_grouped
from . import expert_gemv
from .layer import Layer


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


COMBINE = Kernel("combine", "combine.cuh", "combine::run", CombineArgs)


def kernels(dtype: torch.dtype) -> list[Kernel]:
    """What a layer with x of this type can need, beside its grouped products."""
    return [routing.KERNEL, COMBINE, gate_and_quantize.KERNEL, expert_gemv.kernel(dtype)]


def layout_for(gpu: Gpu | None, activations: str) -> str:
    """Of the weights' scales, as this GPU's kernels for groups read them."""
    return "blocked" if gpu and gpu.has_cutlass_fp4 and activations == "nvfp4" else "linear"


def _combine(steps: Steps, layer: Layer, rows: torch.Tensor, rows_of_pairs: torch.Tensor) -> None:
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


def add_sorted_steps(
    steps: Steps, layer: Layer, backends: Sequence[Backend[Any]], configs: Sequence[Tiled]
) -> None:
    inner, rows = (steps.scratch((layer.ids.numel(), size), kind) for size, kind in layer.results)
    x = (
        gate_and_quantize.by_rows(steps, layer.x[None])
        if layer.quantizes
        else Matrix(layer.x[None])
    )
    used_rows = steps.scratch((1,), torch.int32)
    gathering, in_order, rows_of_pairs = routing.sort(
        steps, layer.ids, layer.sizes[0], configs, used_rows=address_of(used_rows)
    )
    first = layer.first(x, inner, gathering)
    if layer.quantizes:
        products, activation = backends[0].add_products(steps, first, configs[0])
        between = gate_and_quantize.by_rows(steps, products, activation, used_rows)
    else:
        backends[0].add_steps(steps, first, configs[0])
        between = Matrix(inner[None])
    backends[1].add_steps(steps, layer.second(between, rows, in_order), configs[1])
    _combine(steps, layer, rows, rows_of_pairs)


def add_hopper_steps(
    steps: Steps, layer: Layer, configs: Sequence[sm90_grouped.Config], gpu: Gpu
) -> None:
    """The first product leaves its result arranged for the second, which overlaps its end."""
    (experts, *widths), pairs = layer.sizes, layer.ids.numel()
    # As one buffer, or the second's result could be given room that the first still reads.
    both = steps.scratch((pairs * sum(widths),), layer.x.dtype)
    inner, rows = (part.view(pairs, -1) for part in both.split([pairs * w for w in widths]))
    # Any copy comes first, because nothing may run between the two.
    x = Matrix(layer.x[None]).aligned(steps, "activations")
    first, second = (
        sm90_grouped.with_readable_weights(steps, call)
        for call in (layer.first(x, inner, Groups()), layer.second(Matrix(inner[None]), rows, None))
    )
    overlap = address_of(steps.scratch((2,), torch.int32))
    of_overlap = {"overlap": overlap, **sm90_grouped.overlap_of(configs[0], first.problem, gpu)}
    if sm90_grouped.is_quicker_with_copies(configs[0], first.problem, gpu):
        gathering, in_order, rows_of_pairs = routing.sort(
            steps, layer.ids, experts, configs, **of_overlap
        )
        x, gathering = routing.scattered(steps, x, rows_of_pairs), replace(gathering, gather=None)
    else:
        x, arranging = routing.arranged(steps, x)
        gathering, in_order, rows_of_pairs = routing.sort(
            steps, layer.ids, experts, configs, arrangement=arranging, **of_overlap
        )
    first, second = replace(first, a=x, groups=gathering), replace(second, groups=in_order)
    sm90_grouped.launch(steps, first, configs[0], arranges_output=True, overlap=overlap)
    sm90_grouped.launch(steps, second, configs[1], is_second=True, overlap=overlap)
    _combine(steps, layer, rows, rows_of_pairs)
