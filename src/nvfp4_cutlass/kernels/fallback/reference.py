"""Computes products in plain PyTorch on any device. It is the default on a CPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...formats import codes
from ...formats.matrix import Matrix
from ...runtime.steps import Steps
from ..base.backend import Backend
from ..base.call import FUSED_FEATURES, GPU_ACTIVATIONS, Call
from ..base.config import Config
from ..elementwise import finish_fusion, finish_sums


class Reference(Backend[Config]):
    archs = None
    activations = (*GPU_ACTIVATIONS, "fp32")
    features = ("bias", "alpha", *FUSED_FEATURES, "groups")

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        steps.in_torch(compute, call)


def compute(call: Call) -> None:
    """Fills call.out, which must hold real tensors, as exactly as float32 sums allow."""
    if call.b.format == "fp8":
        call = replace(call, b=Matrix.of_floats(call.b.as_fp8().dequantize()))
    if call.groups is not None:
        ends = call.groups.ends
        assert ends is not None
        if call.a.format == "nvfp4":  # a group may start at any row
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
    """Yields each group that has rows, with those rows. Waits for the device."""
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
    if matrix.format != "nvfp4":
        return matrix.data.double()
    return codes.decode(matrix.data, matrix.linear_scales()).double()


REFERENCE = Reference("reference", [Config("torch")])
