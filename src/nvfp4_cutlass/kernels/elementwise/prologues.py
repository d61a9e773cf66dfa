"""The prologues that a call can have."""

from dataclasses import dataclass, replace

import torch

from ...formats import quantize
from ...formats.matrix import Matrix
from ...runtime.steps import Steps
from ..base.call import Prologue
from . import gate_and_quantize


@dataclass(frozen=True)
class Quantize(Prologue):
    """Quantizes float activations to NVFP4. Without a global scale, it fits one to each row."""

    format = "nvfp4"

    global_scale: torch.Tensor | None = None  # [L, M]
    layout: str = "blocked"  # of the scales that it writes

    @property
    def name(self) -> str:
        return "quantize_by_row" if self.global_scale is None else "quantize"

    def part(self, batches: slice, tokens: slice) -> "Quantize":
        scale = self.global_scale
        return self if scale is None else replace(self, global_scale=scale[batches, tokens])

    def add_steps(self, steps: Steps, a: Matrix) -> Matrix:
        if self.global_scale is None:
            return gate_and_quantize.by_rows(steps, a.data, layout=self.layout)
        operands = quantize.Operands(a.data, self.global_scale, None, self.layout)
        data, scales, fitted = (steps.scratch(*part) for part in quantize.describe(operands))
        quantize.add_steps(steps, operands, data, scales, fitted)
        return Matrix("nvfp4", data, scales, self.layout, self.global_scale)

    def fused_operand(self, a: Matrix) -> Matrix:
        return replace(a, global_scale=self.global_scale)
