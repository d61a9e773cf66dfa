"""Plain PyTorch, on any device: the default on a CPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...formats import codes
from ...formats.matrix import Matrix
from ...runtime.device import Gpu
from ...runtime.steps import Steps
from ..base.backend import Backend, Rank
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call, Problem
from ..base.config import Config
from ..elementwise import finish_fusion, finish_sums


class Reference(Backend[Config]):
    archs = None
    activations = (*GPU_ACTIVATIONS, "fp32")
    features = ("bias", "alpha", *FUSED_FEATURES, "groups")

    def rank(self, problem: Problem, gpu: Gpu) -> Rank:
        return Rank.LAST

    def worth_timing(self, ranked: list[Config], problem: Problem, gpu: Gpu) -> list[Config]:
        return []

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        steps.in_torch(compute, call)


def compute(call: Call) -> None:
    """On real tensors."""
    if call.groups is not None:
        ends = call.groups.ends
        assert ends is not None
        if call.a.scales is not None:  # a group may start at any row
            call = replace(call, a=replace(call.a, scales=call.a.linear_scales(), layout="linear"))
        call.out.zero_()
        for group, rows in group_spans(ends, call.out.shape[1]):
            compute(call.of_group(group, rows))
    elif call.problem.is_fused:
        for part in call.by_outputs(codes.PIECE_VALUES):
            count = 1 if part.epilogue.gate is None else 2
            products = part.out.new_empty(count, *part.out.shape, dtype=torch.float32)
            for plain in part.plain_products(products):
                _multiply(plain)
            finish_fusion.finish_in_pytorch(products, part)
    else:
        _multiply(call)


def group_spans(ends: torch.Tensor, rows: int) -> Iterator[tuple[int, slice]]:
    """Each group that has rows. Waits for the device."""
    start = 0
    for group, end in enumerate([] if ends.is_meta else ends.clamp(max=rows).tolist()):
        if end > start:
            yield group, slice(start, end)
            start = end


def _multiply(call: Call) -> None:
    for same_weights in call.by_weights(codes.PIECE_VALUES):
        # In float64, so that neither autocast nor a TF32 setting can cost precision.
        weights = _values(same_weights.b)
        for part in same_weights.by_tokens(codes.PIECE_VALUES):
            finish_sums.finish_in_pytorch((_values(part.a) @ weights.mT).float(), part)


def _values(matrix: Matrix) -> torch.Tensor:
    if matrix.scales is None:
        return matrix.data.double()
    return codes.decode(matrix.data, matrix.linear_scales()).double()


REFERENCE = Reference("reference", [Config("torch")])
