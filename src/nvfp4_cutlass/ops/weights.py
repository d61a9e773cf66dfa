"""Checks and prepares the weights of the gated, grouped and expert operators."""

import torch

from ..formats.dtypes import kind_of
from ..formats.tensor import NVFP4Tensor
from ..kernels.base.call import Projection
from ..runtime.steps import Steps
from .arguments import Geometry, not_nvfp4
from .folding import Folding

Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, float, str]
LARGEST_COUNT = 2**31 - 1024  # of rows, columns or batches; leaves room to round up to a tile


def parts_of(name: str, weights: object) -> Parts:
    if not isinstance(weights, NVFP4Tensor):
        raise not_nvfp4(name, weights)
    return weights._parts()


def check_shape(name: str, given: torch.Size, symbols: str, wanted: tuple[int, ...]) -> None:
    if given != wanted:
        raise ValueError(f"{name} must have shape {symbols} = {list(wanted)}, got {list(given)}")


def check_floats(name: str, values: object, symbols: str, wanted: tuple[int, ...]) -> None:
    """Checks that `values` is None, or a float tensor of the wanted shape."""
    if values is None:
        return
    if not isinstance(values, torch.Tensor) or not values.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {kind_of(values)}")
    check_shape(name, values.shape, symbols, wanted)


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count > LARGEST_COUNT:
            raise ValueError(f"{name} must be at most {LARGEST_COUNT}, got {count}")


def projection(
    steps: Steps, weights: NVFP4Tensor, bias: torch.Tensor | None, host_alpha: float
) -> Projection:
    """Returns weights of [N, K] or [E, N, K], and their bias, in the form that backends take."""
    lead = tuple(weights.shape[:-2])
    folding = Folding(steps, Geometry(lead, lead, lead))
    return Projection(folding.weights(weights), folding.epilogue(bias, None).bias, host_alpha)
