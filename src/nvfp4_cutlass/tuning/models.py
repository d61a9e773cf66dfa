"""Lists the products that a model computes, for warmup and tune."""

import torch

from ..formats.dtypes import HALF_DTYPES
from ..kernels.base.call import Problem
from ..kernels.experts.layer import products


class KernelLayer(torch.nn.Module):
    """A module that launches our kernels. Its buffers are on the device where they run."""

    def _problems(self, dtype: torch.dtype) -> list[Problem]:
        """Returns what the layer computes for one token of `dtype`, if a GPU takes that type."""
        raise NotImplementedError


def layers_of(model: torch.nn.Module) -> list[KernelLayer]:
    layers = [module for module in model.modules() if isinstance(module, KernelLayer)]
    if not layers:
        kind = type(model).__name__
        raise ValueError(f"target must hold an NVFP4Linear or NVFP4Experts; this {kind} has none")
    return layers


def input_dtypes(model: torch.nn.Module) -> list[torch.dtype]:
    """Returns the model's 16-bit types, or if it has none, every type that it may be given."""
    present = {parameter.dtype for parameter in model.parameters()}
    own = [dtype for dtype in HALF_DTYPES if dtype in present]
    return own or [*HALF_DTYPES, *present & {torch.float32}]


def problems_of(model: torch.nn.Module) -> list[Problem]:
    """Returns each distinct problem once, and the grouped products within each expert layer."""
    layers, dtypes = layers_of(model), input_dtypes(model)
    own = [p for layer in layers for dtype in dtypes for p in layer._problems(dtype)]
    inner = [product for p in own if p.top_k for product in products(p)]
    return list(dict.fromkeys(inner + own))
