"""Plain PyTorch, on any device: the default on a CPU."""

import torch

from ..formats import codes
from ..formats.matrix import Matrix
from ..runtime.device import Gpu
from ..runtime.steps import Steps
from .backend import Backend, Rank
from .call import GPU_ACTIVATIONS, Call, Problem
from .config import Config
from .finish_sums import finish_in_pytorch


class Reference(Backend[Config]):
    archs = None
    activations = (*GPU_ACTIVATIONS, "fp32")
    features = ("bias", "alpha")

    def rank(self, problem: Problem, gpu: Gpu) -> Rank:
        return Rank.LAST

    def worth_timing(self, ranked: list[Config], problem: Problem, gpu: Gpu) -> list[Config]:
        return []

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        steps.in_torch(compute, call)


def compute(call: Call) -> None:
    """On real tensors."""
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
