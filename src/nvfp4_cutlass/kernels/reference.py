"""Plain PyTorch, on any device: the default on a CPU."""

import torch

from ..formats import codes
from ..formats.matrix import Matrix
from ..gpu import Gpu
from .backend import Backend, Config
from .call import Call, Problem


class Reference(Backend):
    name = "reference"

    def __init__(self) -> None:
        super().__init__([Config("torch")])

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        return None

    def run(self, call: Call, config: Config) -> None:
        problem = call.problem
        for batch in range(problem.batch):
            weights, tokens = _Rows(call.b, batch), _Rows(call.a, batch)
            for columns in codes.row_pieces(problem.n, problem.k):
                decoded = weights.values(columns)
                for rows in codes.row_pieces(problem.m, max(problem.k, decoded.shape[0])):
                    # In float64, so that neither autocast nor a TF32 setting can cost precision.
                    sums = (tokens.values(rows) @ decoded.T).float()
                    call.out[batch, rows, columns] = apply_epilogue(
                        sums, call, slice(batch, batch + 1), rows, columns
                    )[0]


def apply_epilogue(
    sums: torch.Tensor, call: Call, batches: slice, rows: slice, columns: slice
) -> torch.Tensor:
    """Global scales, alpha and bias, in float32, for a part of the output."""
    multiplier = sums.new_full((1, 1, 1), call.host_alpha)
    if call.alpha is not None:
        multiplier = multiplier * call.alpha.float()
    if call.b.global_scale is not None:
        multiplier = multiplier * call.b.global_scale[batches, None, columns].float()
    if call.a.global_scale is not None:
        sums = sums * call.a.global_scale[batches, rows, None].float()
    sums = sums * multiplier
    return sums if call.bias is None else sums + call.bias[batches, None, columns].float()


class _Rows:
    def __init__(self, matrix: Matrix, batch: int) -> None:
        self._data = matrix.data[batch]
        self._scales = None if matrix.scales is None else matrix.linear_scales(batch)

    def values(self, rows: slice) -> torch.Tensor:
        if self._scales is None:
            return self._data[rows].double()
        return codes.decode(self._data[rows], self._scales[rows]).double()
