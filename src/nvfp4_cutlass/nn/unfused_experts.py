"""Experts that the moe operator cannot run: any activation, a norm after each, FP8 weights."""

from collections.abc import Callable, Mapping

import torch

from ..formats.fp8 import FP8Tensor
from ..kernels.base.call import Problem
from ..kernels.fallback.reference import group_spans
from ..ops.fp8 import fp8_linear
from ..ops.grouped import grouped_gemm
from .holder import Weight, WeightHolder


class GroupedLinear(WeightHolder):
    """Multiplies rows that are sorted by expert by one projection of all experts, [E, N, K]."""

    def __init__(self, weight: Weight, bias: torch.Tensor | None) -> None:
        super().__init__(weight)
        self.register_buffer("bias", bias)

    def forward(self, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight, self._buffers["bias"]
        if not isinstance(weight, FP8Tensor):
            return grouped_gemm(x, weight, ends, bias=bias)
        out = x.new_zeros(len(x), weight.shape[1])
        for expert, rows in group_spans(ends, len(x)):
            own_bias = None if bias is None else bias[expert]
            out[rows] = fp8_linear(x[rows], weight.data[expert], weight.scale[expert], own_bias)
        return out

    def _problems(self, dtype: torch.dtype) -> list[Problem]:
        count = 0 if isinstance(self.weight, FP8Tensor) else self.weight.shape[0]
        return [problem.in_groups(count) for problem in super()._problems(dtype)]


class UnfusedExperts(torch.nn.Module):
    """Runs experts as separate 16-bit products. It is called as NVFP4Experts is.

    Args:
        sides: the weight and bias of "up", "down" and perhaps "gate".
        activation: of the gate's product, if there is one, and up's.
        finish: of the experts' outputs and their ids, before the routing weights.
    """

    gate: GroupedLinear
    up: GroupedLinear
    down: GroupedLinear

    def __init__(
        self,
        sides: Mapping[str, tuple[Weight, torch.Tensor | None]],
        activation: Callable[..., torch.Tensor],
        finish: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        for name, side in sides.items():
            self.add_module(name, GroupedLinear(*side))
        self.num_experts, self.has_gate = sides["up"][0].shape[0], "gate" in sides
        self.activation, self.finish = activation, finish

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        count, slots, hidden = self.num_experts, topk_ids.shape[-1], x.shape[-1]
        ids = topk_ids.flatten()
        is_known = (ids >= 0) & (ids < count)
        # Pairs without an expert sort last, past every group's end.
        ordered, pairs = torch.where(is_known, ids, count).sort(stable=True)
        experts = torch.arange(count, dtype=ids.dtype, device=ids.device)
        ends = torch.searchsorted(ordered, experts, right=True, out_int32=True)
        rows = x.reshape(-1, hidden)[pairs // slots]
        first = (self.gate, self.up) if self.has_gate else (self.up,)
        rows = self.down(self.activation(*[side(rows, ends) for side in first]).to(x.dtype), ends)
        if self.finish is not None:
            rows = self.finish(rows, ordered.clamp(max=count - 1))
        weights = torch.where(is_known, topk_weights.flatten().float(), 0)
        weighted = rows[pairs.argsort()] * weights[:, None]
        return weighted.view(-1, slots, hidden).sum(1).to(x.dtype).view(x.shape)
