"""Plain PyTorch, on any device: the default on a CPU."""

import torch

from ..formats import codes
from ..formats.matrix import Matrix
from ..gpu import Gpu
from .backend import Backend
from .call import Call, Problem
from .config import Config
from .finish_sums import finish_in_pytorch


class Reference(Backend):
    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        return None

    def run(self, call: Call, config: Config) -> None:
        for same_weights in call.by_weights(codes.PIECE_VALUES):
            # In float64, so that neither autocast nor a TF32 setting can cost precision.
            weights = _values(same_weights.b)
            for part in same_weights.by_tokens(codes.PIECE_VALUES):
                finish_in_pytorch((_values(part.a) @ weights.mT).float(), part)


def _values(matrix: Matrix) -> torch.Tensor:
    if matrix.scales is None:
        return matrix.data.double()
    return codes.decode(matrix.data, matrix.linear_scales()).double()


REFERENCE = Reference("reference", [Config("torch")])
